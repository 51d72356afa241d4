"""A worker's start, in order: its model, its plan, its sidecars, its ranks and its weights."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvbaton.config import ClusterConfig
from kvbaton.kv.shared_memory import allocate
from kvbaton.model.hub import fetch_model
from kvbaton.runtime.launch import CORES_FILE_BYTES, WorkerLaunch, rank_socket, rendezvous_file
from kvbaton.runtime.liveness import BEATS_PER_TIMEOUT
from kvbaton.setup_error import SetupError
from kvbaton_engine.kv_cache.layout import describe, pool_bytes
from kvbaton_engine.kv_cache.prefault import PagePrefaulter
from kvbaton_engine.ranks.leader import Ranks
from kvbaton_engine.ranks.messages import Assignment
from kvbaton_engine.scheduling.pacing import Pacer
from kvbaton_engine.worker.core import Core, Report, build
from kvbaton_engine.worker.plan import WorkerPlan
from kvbaton_engine.worker.preflight import prepare_worker
from kvbaton_engine.worker.sidecar import Sidecar, transport_of
from kvbaton_engine.worker.tiers.tiers import tier_config

log = logging.getLogger(__name__)

# Rows that take a CPU about as long as reading the weights does, so that a step of their own wastes little.
LAST_CHUNK = 16


async def start_up(
    cluster: ClusterConfig, role: str, launch: WorkerLaunch, ranks: Ranks, report: Report
) -> tuple[Core, list[Sidecar]]:
    config = cluster.section(role)
    report("fetching the model")
    folder = await asyncio.to_thread(fetch_model, cluster.model, cluster.revision)
    cores_fd = allocate(CORES_FILE_BYTES) if launch.cores_fd is None else launch.cores_fd
    ranks_on_host = launch.ranks_on_host or launch.workers_on_host * config.ranks
    backend, plan = await asyncio.to_thread(
        prepare_worker, folder, config, launch.workers_on_host, ranks_on_host, launch.first_gpu, cores_fd
    )
    on_cpu = not backend.gpu(0)
    if on_cpu and role == "ctx" and cluster.pulls_during_prefill:
        plan = replace(plan, limits=replace(plan.limits, last_chunk=LAST_CHUNK))
    report("waiting for its sidecar")
    transport = transport_of(config)
    sidecars = await asyncio.gather(
        *(
            Sidecar.connect(
                rank_socket(launch.sidecar_socket, rank),
                pool_bytes(layout),
                transport,
                backend.gpu(rank),
                tier_config(config.kv_cache_config, plan.layouts, rank),
            )
            for rank, layout in enumerate(plan.layouts)
        )
    )
    kv = backend.kv_pool(plan.layout, sidecars[0].memory)
    if config.ranks == 1:
        core = await asyncio.to_thread(build, plan, backend, kv, report)
        if on_cpu:
            core.engine.prefaulter = PagePrefaulter(core.engine.scheduler.block_manager.allocators, kv)
        if on_cpu and launch.cores_fd is not None:
            core.engine.pacer = Pacer(cores_fd, role == "ctx", config.decode_pace_ms)
    else:
        from kvbaton_engine.ranks.links import TorchLinks

        report("starting its other ranks")
        rendezvous, report_s = _new_rendezvous(launch), cluster.freeze_timeout_ms / 1000 / BEATS_PER_TIMEOUT
        ranks.start(launch.name, _assignments(plan, sidecars, launch.first_gpu, cores_fd, rendezvous, report_s))
        links = await asyncio.to_thread(TorchLinks, plan.shards[0], backend.device, rendezvous)
        core = await asyncio.to_thread(build, plan, backend, kv, report, links, ranks.tell)
        report("waiting for its other ranks to load their weights")
        await ranks.loaded(backend.name, core.fingerprint.weights)
        log.info("%d ranks: TP%d x PP%d", config.ranks, config.tensor_parallel_size, config.pipeline_parallel_size)
    await asyncio.to_thread(plan.check_files_unchanged)
    log.info(
        "%s; %s (%.2f GB once used); max_seq_len %d",
        backend.summary,
        describe(plan.groups, plan.layout),
        sum(map(pool_bytes, plan.layouts)) / 1e9,
        plan.limits.max_seq_len,
    )
    if (cache := config.kv_cache_config).tier_sizes:
        log.info("tiers: %s", ", ".join(f"{size / 1e9:.3g} GB of {name}" for name, size in cache.tier_sizes.items()))
    elif cache.host_cache_size or cache.disk_cache_size:
        log.warning("it uses no tier, since its kv_cache_config.enable_block_reuse is false")
    if role == "gen" and _lacks_head_kv(cluster):
        log.warning(
            "ctx does not run this drafter's head, so its KV for prompts does not arrive. Answers are the same, but "
            "drafts start a step later and never see the prompt, so fewer are accepted, above all where an answer "
            "quotes its prompt. Give context_servers the same speculative_config to avoid that."
        )
    return core, sidecars


def _new_rendezvous(launch: WorkerLaunch) -> Path:
    """It must stay for as long as the ranks run, because NCCL's monitor thread keeps reading it."""
    path = rendezvous_file(launch.sidecar_socket)
    try:
        path.unlink(missing_ok=True)  # the last worker's
        path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise SetupError(f"cannot make the file through which its ranks meet: {error}") from None
    return path


def _assignments(
    plan: WorkerPlan, sidecars: Sequence[Sidecar], first_gpu: int, cores_fd: int, rendezvous: Path, report_s: float
) -> list[Assignment]:
    return [
        Assignment(
            shard=shard,
            config=plan.config,
            gpu=first_gpu + shard.rank,
            folder=plan.folder,
            architecture=plan.architecture,
            layout=plan.layouts[shard.rank].SerializeToString(),
            step_tokens=plan.step_tokens,
            captured=plan.captured,
            pool=sidecars[shard.rank].pool,
            cores_fd=cores_fd,
            rendezvous=rendezvous,
            report_s=report_s,
        )
        for shard in plan.shards[1:]
    ]


def _lacks_head_kv(cluster: ClusterConfig) -> bool:
    """Whether gen runs a head, and takes its prompts from workers that do not run the same one."""
    ctx, gen = (
        (drafter.speculative_model, drafter.eagle3_layers_to_capture, drafter.target_layer_ids)
        if (drafter := section.speculative_config) and drafter.decoding_type in ("Eagle3", "DFlash", "DSpark", "MTP")
        else None
        for section in (cluster.context_servers, cluster.generation_servers)
    )
    return cluster.context_servers.num_instances > 0 and gen is not None and gen != ctx
