"""A real router process between fake workers that answer at once and clients that only count."""

import asyncio
import json
import os
import random
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from urllib.request import ProxyHandler, build_opener

import grpc

from kvbaton.cli.ports import Ports
from kvbaton.kv.fingerprint import PROTOCOL
from kvbaton.model.hub import fetch_model
from kvbaton.net import rpc
from kvbaton.net.credentials import CLUSTER_SECRET
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1 import context_pb2, context_pb2_grpc, generation_pb2, generation_pb2_grpc, worker_pb2_grpc
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH
from kvbaton.v1.inference_pb2 import GenerateRequest
from kvbaton.v1.worker_pb2 import WORKER_STATE_READY, Fingerprint, GetStatusResponse, WorkerStatus
from kvbaton_engine.worker.cache_feed import NAMES_PER_MESSAGE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer
HOST = "127.0.0.1"
CORES = sorted(os.sched_getaffinity(0))


class FakeFleet(worker_pb2_grpc.WorkerServiceServicer):
    """Any number of ctx and gen workers. A ctx gives first tokens. A gen's message has a token for each of its jobs."""

    def __init__(self, vocabulary: Vocabulary, cached_blocks: int) -> None:
        fingerprint = Fingerprint(tokenizer=vocabulary.digest, protocol=PROTOCOL)
        self._status = WorkerStatus(state=WORKER_STATE_READY, fingerprint=fingerprint, max_seq_len=1 << 20, pids=[1])
        # Whole words, so that every token is an event of its own.
        self._words = [i for i, text in enumerate(vocabulary.token_bytes) if text[:1] == b" " and text[1:].isalpha()]
        self._cached_blocks = cached_blocks
        self._awaited = 0
        self._all_here = asyncio.Event()

    def hold_until(self, jobs: int) -> None:
        """No gen speaks until so many jobs have come, so that they are all open at once."""
        self._awaited = jobs
        self._all_here.clear()

    async def GetStatus(self, request, context):
        return GetStatusResponse(status=self._status)

    async def Prefill(self, requests, context):
        await context.write(context_pb2.PrefillResponse(status=self._status))
        async for request in requests:
            response = context_pb2.PrefillResponse()
            if request.watch_cache.on:
                await self._tell_cache(context, context_pb2.PrefillResponse)
            elif request.HasField("submit"):
                self._next_token(self._open(response, request.submit), request.submit.job.stop.max_tokens)
                await context.write(response)

    async def Decode(self, requests, context):
        submits, arrived = [], asyncio.Event()

        async def read() -> None:
            async for request in requests:
                if request.HasField("submit"):
                    submits.append(request.submit)
                    arrived.set()
                    self._awaited -= 1
                    if self._awaited <= 0:
                        self._all_here.set()

        await context.write(generation_pb2.DecodeResponse(status=self._status))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(read())
            while await arrived.wait() and await self._all_here.wait():
                arrived.clear()
                response = generation_pb2.DecodeResponse()
                jobs = [(self._open(response, submit), submit.job.stop.max_tokens) for submit in submits]
                submits.clear()
                while not all(update.finish_reason for update, _ in jobs):
                    for update, max_tokens in jobs:
                        self._next_token(update, max_tokens)
                    await context.write(response)

    def _open(self, response, submit):
        usage = {"prompt_tokens": len(submit.job.prompt), "completion_tokens": len(submit.choices[0].output)}
        return response.updates.add(job_id=submit.job.id, tokens=[{}], usage=usage)

    def _next_token(self, update, max_tokens: int) -> None:
        usage = update.usage
        update.offset = offset = usage.completion_tokens
        update.tokens[0].id = self._words[offset % len(self._words)]
        usage.completion_tokens = offset + 1
        if offset + 1 == max_tokens:
            update.finish_reason = FINISH_REASON_LENGTH

    async def _tell_cache(self, context, response_type) -> None:
        await context.write(response_type(cache=CacheNews(start={"tokens_per_block": 32})))
        for told in range(0, self._cached_blocks, NAMES_PER_MESSAGE):
            names = [random.randbytes(16) for _ in range(min(NAMES_PER_MESSAGE, self._cached_blocks - told))]
            await context.write(response_type(cache=CacheNews(stored=names)))


@dataclass(frozen=True)
class Cost:
    cpu_s: float  # of the router's process, all threads
    wall_s: float


@dataclass
class Rig:
    fleet: FakeFleet
    pid: int  # of the router
    port: int
    grpc_port: int

    async def stream(self, prompts: list, max_tokens: int, api: str = "http", **fields) -> Cost:
        """Streams an answer to each prompt, all at once. A prompt is a user's message, or token ids."""
        ask = {"http": self._http, "grpc": self._grpc}[api]
        async with grpc.aio.insecure_channel(f"{HOST}:{self.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
            self._generate = channel.unary_stream("/kvbaton.v1.InferenceService/Generate")
            self.fleet.hold_until(len(prompts))
            cpu, wall = self.cpu_s(), time.perf_counter()
            counts = await asyncio.gather(*(ask(prompt, max_tokens, fields) for prompt in prompts))
            cost = Cost(self.cpu_s() - cpu, time.perf_counter() - wall)
        if set(counts) != {max_tokens}:
            raise SystemExit(f"streams had {set(counts)} events, not {max_tokens}")
        return cost

    def cpu_s(self) -> float:
        return time.clock_gettime(~self.pid << 3 | 2)  # Linux's CPU clock of a process, finer than its ticks

    def workers(self) -> list[dict]:
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://{HOST}:{self.port}/cluster_info") as info:
            return json.load(info)["workers"]
        return []

    async def _http(self, prompt, max_tokens: int, fields: dict) -> int:
        chat = isinstance(prompt, str)
        given = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        body = json.dumps(given | fields | {"max_tokens": max_tokens, "stream": True})
        path = "/v1/chat/completions" if chat else "/v1/completions"
        reader, writer = await asyncio.open_connection(HOST, self.port, limit=1 << 24)
        head = f"POST {path} HTTP/1.1\r\nhost: {HOST}\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        response = await reader.read()
        writer.close()
        return response.count(b'"choices":[{')

    async def _grpc(self, prompt: str, max_tokens: int, fields: dict) -> int:
        request = GenerateRequest(messages=[{"role": "user", "content": prompt}], max_tokens=max_tokens, stream=True)
        return len([None async for _ in self._generate(request.SerializeToString())])


@asynccontextmanager
async def relayed(each: int = 1, cached_blocks: int = 0) -> AsyncIterator[Rig]:
    """A router on one core, over `each` ctx and `each` gen. This process keeps to the other cores."""
    os.environ.setdefault(CLUSTER_SECRET, secrets.token_hex(16))
    folder = fetch_model(MODEL, None, weights=False)
    fleet = FakeFleet(Vocabulary.load(folder), cached_blocks)
    services = {
        "kvbaton.v1.ContextService": partial(context_pb2_grpc.add_ContextServiceServicer_to_server, fleet),
        "kvbaton.v1.GenerationService": partial(generation_pb2_grpc.add_GenerationServiceServicer_to_server, fleet),
        "kvbaton.v1.WorkerService": partial(worker_pb2_grpc.add_WorkerServiceServicer_to_server, fleet),
    }
    async with AsyncExitStack() as stack:
        listeners = [await stack.enter_async_context(rpc.listen(f"{HOST}:0", services)) for _ in range(2 * each)]
        urls = [f"{HOST}:{listener.port}" for listener in listeners]
        ports = stack.enter_context(Ports())
        port, grpc_port = (ports.claim(HOST, 0, "the benchmark") for _ in range(2))
        keys = {"context_servers.urls": urls[:each], "generation_servers.urls": urls[each:]}
        keys |= {"port": port, "grpc_port": grpc_port, "max_pending_choices": 1 << 20, "freeze_timeout_ms": 3_600_000}
        command = [sys.executable, "-m", "kvbaton", "router", str(folder)]
        command += [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]

        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, CORES[:1])  # which the router inherits
        router = stack.enter_context(subprocess.Popen(command, env=os.environ | {"KVBATON_LOG_LEVEL": "error"}))
        stack.callback(router.terminate)
        os.sched_setaffinity(0, CORES[1:] or CORES)

        def ready(worker: dict) -> bool:
            indexed = each == 1 or worker["role"] == "gen" or worker["blocks_indexed"] == cached_blocks
            return worker["state"] == "ready" and indexed

        rig = Rig(fleet, router.pid, port, grpc_port)
        while not ((workers := await asyncio.to_thread(rig.workers)) and all(map(ready, workers))):
            if router.poll() is not None:
                raise SystemExit("the router did not start")
            await asyncio.sleep(0.1)
        await rig.stream(["Warm up."] * 8, 8)
        yield rig
