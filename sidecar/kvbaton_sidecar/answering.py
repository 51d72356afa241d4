"""Turns a refusal into the status of its gRPC call."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from kvbaton.errors import RequestError
from kvbaton.kv.transports import ANSWERED

Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def answering(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(error.status, error.message, (ANSWERED,))
