"""A real router whose workers are a script, for answers that no small model gives on demand."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx

from kvbaton.config import ClusterConfig
from kvbaton.net import http_server
from kvbaton.net.rpc import public_access
from kvbaton.v1.common_pb2 import FINISH_REASON_STOP, Usage
from kvbaton.v1.job_pb2 import Token, Update
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_router.api.http.routes import http_app
from kvbaton_router.pipeline import Pipeline


class Script:
    """A dispatcher whose jobs play `steps`: an Update is sent, an exception raised, a number slept."""

    fleet = SimpleNamespace(max_seq_len=512)
    fingerprint = Fingerprint()

    def __init__(self, planner, steps=(), refusal=None):
        self.steps, self.refusal, self.jobs = steps, refusal, []
        self.pipeline = Pipeline(planner, self)

    async def prepare(self, work, tenant, size):
        return work()

    compute = prepare

    @asynccontextmanager
    async def run(self, jobs, n, request_log, tenant):
        self.jobs += jobs
        if self.refusal:
            raise self.refusal
        yield self

    async def __aiter__(self):
        for step in self.steps:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, Update):
                yield 0, step
            else:
                await asyncio.sleep(step)

    async def post(self, path="/v1/chat/completions", **body):
        app, door = http_app(self.pipeline, public_access(), ClusterConfig()), http_server.bind("127.0.0.1", 0)
        async with (
            http_server.listen(app, door),
            httpx.AsyncClient(trust_env=False, timeout=None, verify=False) as http,
        ):
            return await http.post(f"http://127.0.0.1:{door.getsockname()[1]}{path}", json=body)


def updates(planner, text, width=1, ending=None):
    """The text, `width` tokens at a time, and then the end token. With an `ending`, the text's last token ends it."""
    ids = planner.prompter.encode(text, False) + ([] if ending else [2])
    steps = [
        Update(
            tokens=[Token(id=i) for i in ids[at : at + width]], usage=Usage(completion_tokens=len(ids[: at + width]))
        )
        for at in range(0, len(ids), width)
    ]
    steps[-1].finish_reason = ending or FINISH_REASON_STOP
    return steps
