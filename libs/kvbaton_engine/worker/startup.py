"""A worker's start, in order: its model, its other hosts, its plan, its sidecars, its ranks and its weights."""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvbaton.config import ClusterConfig, WorkerConfig
from kvbaton.kv.shared_memory import allocate
from kvbaton.model.hub import fetch_model
from kvbaton.runtime.launch import CORES_FILE_BYTES, WorkerLaunch, rendezvous_file
from kvbaton.runtime.liveness import BEATS_PER_TIMEOUT
from kvbaton.setup_error import SetupError
from kvbaton.v1.ranks_pb2 import HostAssignment, JoinResponse
from kvbaton.v1.transfer_pb2 import AttachRequest
from kvbaton_engine.kv_cache.layout import describe, pool_bytes
from kvbaton_engine.kv_cache.prefault import PagePrefaulter
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.ranks.hosts import OtherHost, terms_of
from kvbaton_engine.ranks.leader import Ranks
from kvbaton_engine.ranks.messages import Assignment, Meeting
from kvbaton_engine.scheduling.pacing import Pacer
from kvbaton_engine.speculative.setup import with_draft_length
from kvbaton_engine.worker.core import Core, Report, build
from kvbaton_engine.worker.plan import WorkerPlan
from kvbaton_engine.worker.preflight import prepare_worker
from kvbaton_engine.worker.remote_sidecar import RemoteSidecar
from kvbaton_engine.worker.sidecar import LocalSidecar, Sidecar, connect_sidecars, transport_of
from kvbaton_engine.worker.tiers.tiers import tier_config

log = logging.getLogger(__name__)

# The size of a prompt's last chunk on ctx. A CPU computes this many rows in about the time that it takes to read the
# weights, so giving them a step of their own wastes little.
LAST_CHUNK = 16


async def start_up(
    cluster: ClusterConfig, role: str, launch: WorkerLaunch, ranks: Ranks, report: Report
) -> tuple[Core, list[Sidecar]]:
    config = cluster.section(role)
    report("fetching the model")
    folder = await asyncio.to_thread(fetch_model, cluster.model, cluster.revision)
    hosts: list[OtherHost] = []
    if config.num_hosts > 1:
        architecture = await asyncio.to_thread(load_architecture, folder, config.quantization, config.max_seq_len)
        hosts = await ranks.hosts.gather(terms_of(role, config, cluster.freeze_timeout_ms, architecture), report)
    cores_fd = allocate(CORES_FILE_BYTES) if launch.cores_fd is None else launch.cores_fd
    ranks_on_host = launch.ranks_on_host or launch.workers_on_host * config.ranks_per_host
    workers = max([launch.workers_on_host, *(host.hello.workers for host in hosts)])
    free_elsewhere = [host.hello.free_bytes for host in hosts]
    backend, plan = await asyncio.to_thread(
        prepare_worker, folder, config, workers, ranks_on_host, launch.first_gpu, cores_fd, free_elsewhere
    )
    on_cpu = not backend.gpu(0)
    if on_cpu and role == "ctx" and cluster.pulls_during_prefill:
        plan = replace(plan, limits=replace(plan.limits, last_chunk=LAST_CHUNK))
    report("waiting for its sidecar")
    own = await connect_sidecars(launch.sidecar_socket, _pools(plan)[: config.ranks_per_host], backend)
    sidecars: list[Sidecar] = [*own]
    kv = backend.kv_pool(plan.layout, own[0].memory)
    if config.ranks == 1:
        core = await asyncio.to_thread(build, plan, backend, kv, report)
        if on_cpu:
            core.engine.prefaulter = PagePrefaulter(core.engine.scheduler.block_manager.allocators, kv)
        if on_cpu and launch.cores_fd is not None:
            core.engine.pacer = Pacer(cores_fd, role == "ctx", config.decode_pace_ms)
    else:
        from kvbaton_engine.ranks.links import link

        report("starting its other ranks")
        # Every rank must pad a step to the same graph as rank 0 does.
        settings = await asyncio.to_thread(with_draft_length, config, folder)
        rendezvous = _assign_hosts(hosts, plan, settings, launch) if hosts else _new_rendezvous(launch)
        report_s = cluster.freeze_timeout_ms / 1000 / BEATS_PER_TIMEOUT
        assignments = _assignments(plan, settings, own, launch.first_gpu, cores_fd, rendezvous, report_s)
        ranks.children.start(launch.name, assignments)
        for rank in range(len(own), config.ranks):
            report(f"waiting for the sidecar of its rank {rank}")
            states = ranks.hosts.sidecars[rank]
            sidecars.append(RemoteSidecar(await states.get(), states))
        report("meeting its other ranks")
        links = await link(plan.shards[0], backend.device, rendezvous)
        core = await asyncio.to_thread(build, plan, backend, kv, report, links, ranks.tell)
        report("waiting for its other ranks to load their weights")
        await ranks.loaded(core.fingerprint)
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


def _pools(plan: WorkerPlan) -> list[AttachRequest]:
    """What to ask of each rank's sidecar."""
    transport, cache = transport_of(plan.config), plan.config.kv_cache_config
    return [
        AttachRequest(pool_bytes=pool_bytes(layout), transport=transport, tiers=tier_config(cache, plan.layouts, rank))
        for rank, layout in enumerate(plan.layouts)
    ]


def _new_rendezvous(launch: WorkerLaunch) -> Path:
    """Creates the file by which ranks find each other. It must stay while they run, since NCCL keeps reading it."""
    path = rendezvous_file(launch.sidecar_socket)
    try:
        path.unlink(missing_ok=True)  # left by the previous worker
        path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise SetupError(f"cannot create the file by which the worker's ranks find each other: {error}") from None
    return path


def _assign_hosts(hosts: Sequence[OtherHost], plan: WorkerPlan, config: WorkerConfig, launch: WorkerLaunch) -> Meeting:
    meeting, each = Meeting(launch.leader, launch.interface, secrets.token_bytes(32)), config.ranks_per_host
    for host in hosts:
        its_ranks = slice(host.hello.host * each, (host.hello.host + 1) * each)
        assignment = HostAssignment(
            config=config.model_dump_json(),
            layouts=plan.layouts[its_ranks],
            pools=_pools(plan)[its_ranks],
            step_tokens=plan.step_tokens,
            captured=plan.captured,
            link_key=meeting.link_key,
        )
        host.outbox.put_nowait(JoinResponse(assignment=assignment))
    return meeting


def _assignments(
    plan: WorkerPlan,
    config: WorkerConfig,
    sidecars: Sequence[LocalSidecar],
    first_gpu: int,
    cores_fd: int,
    rendezvous: Path | Meeting,
    report_s: float,
) -> list[Assignment]:
    """The assignments of this host's ranks, other than rank 0."""
    return [
        Assignment(
            shard=shard,
            config=config,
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
        for shard in plan.shards[1 : len(sidecars)]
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
