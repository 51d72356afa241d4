"""The gen worker's gRPC service."""

from collections.abc import AsyncIterator
from functools import partial

from kvbaton.config import ClusterConfig
from kvbaton.runtime.launch import WorkerLaunch
from kvbaton.v1.generation_pb2 import DecodeRequest, DecodeResponse
from kvbaton.v1.generation_pb2_grpc import GenerationServiceServicer, add_GenerationServiceServicer_to_server
from kvbaton_engine.worker.server import Worker
from kvbaton_gen.role import GenRole


class GenService(GenerationServiceServicer):
    def __init__(self, worker: Worker[GenRole]) -> None:
        self._worker = worker

    async def Decode(self, requests: AsyncIterator[DecodeRequest], context: object) -> AsyncIterator[DecodeResponse]:
        async for updates, status, cache, outlook in self._worker.converse(requests):
            yield DecodeResponse(updates=updates, status=status, cache=cache, outlook=outlook)


async def serve(config: ClusterConfig, launch: WorkerLaunch) -> None:
    worker = Worker("gen", GenRole, config)
    add = partial(add_GenerationServiceServicer_to_server, GenService(worker))
    await worker.serve(launch, {"kvbaton.v1.GenerationService": add})
