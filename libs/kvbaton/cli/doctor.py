"""`kvbaton doctor`: tests that this host's kernels are exact for a model, and that KV transfer works."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack

from kvbaton.cli import preflight
from kvbaton.cli.serve import share_a_secret
from kvbaton.cli.sidecars import sidecar_children
from kvbaton.config import ClusterConfig
from kvbaton.model.hub import fetch_model, find_model
from kvbaton.model.sharding import shards
from kvbaton.runtime.launch import socket_path
from kvbaton.runtime.liveness import race
from kvbaton.runtime.supervisor import Supervisor
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.check import Check
from kvbaton_engine.backends.choice import choose, usable_gpus, wanted_attention
from kvbaton_engine.doctor import cpu
from kvbaton_engine.doctor.transfer import check_transfer
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.worker.sidecar import transport_of

_LOOPBACK = "127.0.0.1:0"


async def doctor(config: ClusterConfig) -> None:
    """Prints each result as it comes. Raises at the end if a check failed that has no fallback."""
    preflight.check_models(config, find_model)
    failed = []

    def show(check: Check) -> None:
        verdict = "ok" if check.passed else "FAILED" if check.required else "unused"
        print(f"{verdict:7} {check.name}{check.detail and ': '}{check.detail}", flush=True)
        if check.required and not check.passed:
            failed.append(check.name)

    backend = choose(config.generation_servers)
    show(Check("backend", True, backend.summary))
    # As in `serve`, the ctx workers take the first GPUs, and gen's come after them.
    gen_gpu = config.context_servers.num_instances * config.context_servers.ranks
    show(await _check_transfer(config, [backend.gpu(0), backend.gpu(gen_gpu)]))
    await _check_kernels(config, show)
    if failed:
        raise SetupError(f"this host failed: {'; '.join(failed)}")


async def _check_transfer(config: ClusterConfig, gpus: list[str]) -> Check:
    share_a_secret()
    sockets = {name: socket_path(f"{os.getpid()}-{name}") for name in ("source", "destination")}
    with ExitStack() as cleanup:
        sidecars = [
            child for name, socket in sockets.items() for child in sidecar_children(name, _LOOPBACK, socket, 1, cleanup)
        ]
        transport = transport_of(config.generation_servers)
        checking = asyncio.create_task(check_transfer(list(sockets.values()), gpus, transport))
        await race(checking, Supervisor(config.freeze_timeout_ms / 1000).run_as_one(sidecars))
        return checking.result()


async def _check_kernels(config: ClusterConfig, show: Callable[[Check], None]) -> None:
    """Checks the kernels. The download and the GPU checks take minutes, so they run on a thread and Ctrl-C works."""
    gen, folder = config.generation_servers, await asyncio.to_thread(fetch_model, config.model, config.revision)
    if not usable_gpus():
        for check in await cpu.check_kernels(folder, gen):
            show(check)
        return
    from kvbaton_engine.backends.cuda import check_model

    architecture = load_architecture(folder, gen.quantization, gen.max_seq_len)
    shard, attention = shards(architecture, *gen.parallel_sizes)[0], wanted_attention()
    await asyncio.to_thread(check_model, folder, architecture, gen, shard=shard, attention=attention, report=show)
