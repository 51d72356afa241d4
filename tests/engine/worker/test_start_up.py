"""A worker's start in the test's own process, against a real sidecar."""

import shutil

import pytest

from kvbaton.config import parse_config
from kvbaton.runtime.launch import WorkerLaunch, socket_path
from kvbaton.setup_error import SetupError
from kvbaton_engine.ranks.leader import Ranks
from kvbaton_engine.worker.startup import LAST_CHUNK, start_up
from support.cluster import Process, free_port


@pytest.mark.parametrize(("style", "last_chunk"), [("generation_first", LAST_CHUNK), ("context_first", 0)])
async def test_a_cpu_ctx_shares_its_cores_and_ends_prompts_as_its_schedule_needs(tiny, style, last_chunk, monkeypatch):
    monkeypatch.setenv("KVBATON_BACKEND", "native")
    config = parse_config({"model": str(tiny), "schedule_style": style, "kv_cache_config": {"max_tokens": 64}})
    port = free_port()
    launch = WorkerLaunch(f"127.0.0.1:{port}", socket_path(str(port)))
    with Process("sidecar", launch.listen):
        core, _ = await start_up(config, "ctx", launch, Ranks(1, 5), lambda _: None)
    assert core.engine.pacer and core.engine.prefaulter
    assert core.engine.scheduler.limits.last_chunk == last_chunk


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
        await start_up(config, "gen", launch, Ranks(1, 5), replace_it)
