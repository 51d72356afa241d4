"""A worker's start in the test's own process, against a real sidecar."""

import asyncio
import os
import shutil
import sys

import pytest

from kvbaton.config import parse_config
from kvbaton.kv.shared_memory import allocate
from kvbaton.runtime.launch import CORES_FILE_BYTES, WorkerLaunch, socket_path
from kvbaton.setup_error import SetupError
from kvbaton.v1.job_pb2 import Choice
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.ranks.leader import Ranks
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.scheduling.pacing import Pacer
from kvbaton_engine.worker.startup import LAST_CHUNK, start_up
from support.answers import ids
from support.cluster import PATIENCE_S, Process, free_port, wait_until
from support.toy import toy_job


@pytest.fixture
def cores_file():
    descriptor = allocate(CORES_FILE_BYTES)
    yield descriptor
    os.close(descriptor)


@pytest.mark.parametrize(("style", "chunk_sizes"), [(None, [100 - LAST_CHUNK, LAST_CHUNK]), ("context_first", [100])])
async def test_a_cpu_ctx_asks_for_the_cores_cuts_prompts_for_its_schedule_and_prefaults_its_pool(
    tiny, cores_file, style, chunk_sizes, monkeypatch
):
    monkeypatch.setenv("KVBATON_BACKEND", "native")
    monkeypatch.setattr("kvbaton_engine.scheduling.pacing.ASKS_FOR_S", PATIENCE_S)
    config = parse_config({"model": str(tiny), "schedule_style": style, "kv_cache_config": {"max_tokens": 1024}})
    port = free_port()
    launch = WorkerLaunch(f"127.0.0.1:{port}", socket_path(str(port)), cores_fd=cores_file)
    with Process("sidecar", launch.listen):
        core, [sidecar] = await start_up(config, "ctx", launch, Ranks(config.generation_servers, 5), lambda _: None)

    def pool_is_resident():
        return os.fstat(sidecar.pool).st_blocks * 512 >= pool_bytes(core.layouts[0])

    neighbour, steps = Pacer(cores_file, prefills=False), []
    core.engine.add([Answer(PreparedJob(toy_job(ids(100, 1), 2, eos=False), core.vocabulary, None), Choice())])
    running = asyncio.create_task(
        core.engine.run(
            lambda _: None,
            lambda chunks: steps.extend(
                (chunk.end - chunk.start, neighbour.another_prefills) for chunk in chunks if chunk.prefills
            ),
        )
    )
    try:
        await asyncio.to_thread(wait_until, lambda: steps and not neighbour.another_prefills, "the prefill to end")
        assert steps == [(size, True) for size in chunk_sizes]
        if sys.platform == "linux":  # where a memfd's size shows which pages have been touched
            await asyncio.to_thread(wait_until, pool_is_resident)
    finally:
        running.cancel()


@pytest.mark.parametrize("file", ["target/config.json", "draft/model.safetensors"])
async def test_a_file_that_is_replaced_after_it_was_read_fails_the_start(tiny, tmp_path, file):
    target, draft = (str(shutil.copytree(tiny, tmp_path / name)) for name in ("target", "draft"))
    drafter = {"decoding_type": "DraftTarget", "speculative_model": draft}
    config = parse_config({"model": target, "speculative_config": drafter, "kv_cache_config": {"max_tokens": 64}})
    port = free_port()
    launch = WorkerLaunch(f"127.0.0.1:{port}", socket_path(str(port)))

    def replace_it(stage):
        if stage == "loading the drafter":
            shutil.copy2(tmp_path / file, tmp_path / "new").replace(tmp_path / file)

    with Process("sidecar", launch.listen), pytest.raises(SetupError, match=f"{file} changed while the model was"):
        await start_up(config, "gen", launch, Ranks(config.generation_servers, 5), replace_it)
