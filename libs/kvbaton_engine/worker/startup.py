"""From a config to an engine that is ready to step."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvbaton.architecture import Architecture
from kvbaton.config import ClusterConfig, WorkerConfig
from kvbaton.fingerprint import PROTOCOL, short_name
from kvbaton.hub import fetch_model
from kvbaton.launch import CORES_FILE_BYTES, WorkerLaunch, rank_socket
from kvbaton.liveness import BEATS_PER_TIMEOUT
from kvbaton.setup_error import SetupError
from kvbaton.shared_memory import allocate
from kvbaton.split import Shard, shards
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton.v1.transfer_pb2 import TRANSPORT_GRPC, TRANSPORT_NIXL
from kvbaton.v1.worker_pb2 import Counters, Fingerprint
from kvbaton.vocabulary import Vocabulary
from kvbaton_engine.backends.base import Backend, Links
from kvbaton_engine.backends.choice import choose
from kvbaton_engine.blocks import BlockPool
from kvbaton_engine.drafters.setup import DrafterPlan, plan_drafter
from kvbaton_engine.drafters.speculation import Speculation
from kvbaton_engine.drafters.width import AdaptiveWidth
from kvbaton_engine.engine import Engine
from kvbaton_engine.grammar import GrammarEngine
from kvbaton_engine.kv_pool import KvPool
from kvbaton_engine.layout import BF16_BYTES, DRAFT, FP8_BYTES, TARGET, RegionShape, lay_out, pool_bytes
from kvbaton_engine.models.checkpoint import Checkpoint
from kvbaton_engine.models.fp8 import held_bytes, kv_scales_name
from kvbaton_engine.pacing import Pacer
from kvbaton_engine.ranks.leader import Ranks
from kvbaton_engine.ranks.messages import Assignment
from kvbaton_engine.runner import Runner, Tell
from kvbaton_engine.scheduler import Limits, Scheduler
from kvbaton_engine.worker.memory import GPU_FRACTION, free_memory, gpu_needs, pool_blocks
from kvbaton_engine.worker.sidecar import Sidecar

log = logging.getLogger(__name__)

Report = Callable[[str], None]  # what start-up is doing, for people
# Rows that take a CPU about as long as reading the weights does, so that a step of their own wastes little.
LAST_CHUNK = 16


@dataclass(frozen=True)
class Blueprint:
    """All that can be decided, or refused, before any weights are read."""

    config: WorkerConfig
    folder: Path
    architecture: Architecture
    vocabulary: Vocabulary
    grammars: GrammarEngine
    drafter: DrafterPlan | None
    shards: Sequence[Shard]  # by rank
    layouts: Sequence[KvLayout]  # by rank
    kv_scales: str  # names those of an FP8 cache; empty for a bf16 one
    limits: Limits

    @property
    def layout(self) -> KvLayout:
        """Rank 0's, which alone has a drafter's KV."""
        return self.layouts[0]

    @property
    def step_tokens(self) -> int:
        return self.limits.max_num_tokens + (0 if self.limits.chunked_prefill else self.limits.max_seq_len)

    @property
    def captured(self) -> Sequence[int]:
        return self.drafter.captured if self.drafter else ()


@dataclass(frozen=True)
class Core:
    """A loaded worker of either role."""

    engine: Engine
    vocabulary: Vocabulary
    grammars: GrammarEngine
    layouts: Sequence[KvLayout]  # by rank
    fingerprint: Fingerprint
    counters: Counters
    progress: Callable[[], int]  # rises all through a step


async def start_up(
    cluster: ClusterConfig, role: str, launch: WorkerLaunch, ranks: Ranks, report: Report
) -> tuple[Core, list[Sidecar]]:
    config = cluster.section(role)
    report("fetching the model")
    folder = await asyncio.to_thread(fetch_model, cluster.model, cluster.revision)
    cores_fd = allocate(CORES_FILE_BYTES) if launch.cores_fd is None else launch.cores_fd
    backend = await asyncio.to_thread(choose, config, launch.first_gpu, cores_fd)
    gpu_share = backend.gpu_share(launch.ranks_on_host or launch.workers_on_host * config.ranks)
    blueprint = await asyncio.to_thread(draw_up, folder, config, launch.workers_on_host, gpu_share)
    on_cpu = not backend.gpu(0)
    if on_cpu and role == "ctx" and cluster.schedule_style == "generation_first":
        blueprint = replace(blueprint, limits=replace(blueprint.limits, last_chunk=LAST_CHUNK))
    report("waiting for its sidecar")
    transport = TRANSPORT_GRPC if config.cache_transceiver_config.backend == "GRPC" else TRANSPORT_NIXL
    sidecars = await asyncio.gather(
        *(
            Sidecar.connect(rank_socket(launch.sidecar_socket, rank), pool_bytes(layout), transport, backend.gpu(rank))
            for rank, layout in enumerate(blueprint.layouts)
        )
    )
    kv = backend.kv_pool(blueprint.layout, sidecars[0].memory)
    if config.ranks == 1:
        core = await asyncio.to_thread(build, blueprint, backend, kv, report)
        core.engine.pacer = Pacer(cores_fd, config.decode_pace_ms) if on_cpu else None
    else:
        from kvbaton_engine.ranks.links import TorchLinks

        report("starting its other ranks")
        with tempfile.TemporaryDirectory(prefix="kvbaton-ranks-") as meeting:
            rendezvous, report_s = Path(meeting, "store"), cluster.freeze_timeout_ms / 1000 / BEATS_PER_TIMEOUT
            ranks.start(
                launch.name, _assignments(blueprint, sidecars, launch.first_gpu, cores_fd, rendezvous, report_s)
            )
            links = await asyncio.to_thread(TorchLinks, blueprint.shards[0], backend.device, rendezvous)
            core = await asyncio.to_thread(build, blueprint, backend, kv, report, links, ranks.tell)
            report("waiting for its other ranks to load their weights")
            await ranks.loaded(backend.name)
        log.info("%d ranks: TP%d x PP%d", config.ranks, config.tensor_parallel_size, config.pipeline_parallel_size)
    log.info(
        "%s; %d KV blocks of %d tokens (%.2f GB once used); max_seq_len %d",
        backend.summary,
        blueprint.layout.blocks,
        blueprint.layout.tokens_per_block,
        sum(map(pool_bytes, blueprint.layouts)) / 1e9,
        blueprint.limits.max_seq_len,
    )
    if role == "gen" and _lacks_head_kv(cluster):
        log.warning(
            "ctx does not run this EAGLE-3 head, so its KV for prompts does not arrive. Answers are the same, but "
            "drafts start a step later and never see the prompt, so fewer are accepted, above all where an answer "
            "quotes its prompt. Give context_servers the same speculative_config to avoid that."
        )
    return core, sidecars


def _assignments(
    blueprint: Blueprint, sidecars: Sequence[Sidecar], first_gpu: int, cores_fd: int, rendezvous: Path, report_s: float
) -> list[Assignment]:
    return [
        Assignment(
            shard=shard,
            config=blueprint.config,
            gpu=first_gpu + shard.rank,
            folder=blueprint.folder,
            architecture=blueprint.architecture,
            layout=blueprint.layouts[shard.rank].SerializeToString(),
            step_tokens=blueprint.step_tokens,
            captured=blueprint.captured,
            pool=sidecars[shard.rank].pool,
            cores_fd=cores_fd,
            rendezvous=rendezvous,
            report_s=report_s,
        )
        for shard in blueprint.shards[1:]
    ]


def _lacks_head_kv(cluster: ClusterConfig) -> bool:
    """Whether gen runs an EAGLE-3 head, and takes its prompts from workers that do not run the same one."""
    ctx, gen = (
        (drafter.speculative_model, drafter.eagle3_layers_to_capture)
        if (drafter := section.speculative_config) and drafter.decoding_type == "Eagle3"
        else None
        for section in (cluster.context_servers, cluster.generation_servers)
    )
    return cluster.context_servers.num_instances > 0 and gen is not None and gen != ctx


def draw_up(folder: Path, config: WorkerConfig, workers_on_host: int = 1, gpu_share: int | None = None) -> Blueprint:
    """`gpu_share` is the bytes that each rank may take of its GPU, if it has one."""
    architecture, vocabulary = Architecture.load(folder, config.quantization == "fp8"), Vocabulary.load(folder)
    cache, speculative = config.kv_cache_config, config.speculative_config
    max_seq_len = config.max_seq_len or architecture.max_positions
    if max_seq_len > architecture.max_positions:
        raise SetupError(f"max_seq_len {max_seq_len} is past the {architecture.max_positions} positions of the model")

    split = shards(architecture, config.tensor_parallel_size, config.pipeline_parallel_size)
    drafter = plan_drafter(speculative, folder, vocabulary) if speculative else None
    element_bytes = FP8_BYTES if cache.dtype == "fp8" else BF16_BYTES
    whole = replace(RegionShape.of(TARGET, architecture), element_bytes=element_bytes)
    own, *others = (whole.cut(architecture, shard) for shard in split)
    areas = [[own]]
    if drafter and drafter.region:
        draft = replace(drafter.region, element_bytes=element_bytes)
        areas = [[own, draft]] if drafter.in_target_blocks else [[own], [draft]]
    pools = [areas, *([[shape]] for shape in others)]
    token_bytes = [sum(shape.token_bytes for area in pool for shape in area) for pool in pools]  # by rank
    checkpoint = Checkpoint(folder, architecture.quantization)
    weights, drafter_weights = held_bytes(checkpoint), drafter.weight_bytes if drafter else 0
    if gpu_share is None:
        taken = weights + drafter_weights
        blocks = pool_blocks(config, max_seq_len, sum(token_bytes), taken, free_memory(), workers_on_host)
    else:
        taken = gpu_needs(config, architecture, max_seq_len, weights) + drafter_weights
        blocks = pool_blocks(config, max_seq_len, max(token_bytes), taken, gpu_share, 1, GPU_FRACTION)

    return Blueprint(
        config=config,
        folder=folder,
        architecture=architecture,
        vocabulary=vocabulary,
        grammars=GrammarEngine(config.guided_decoding_backend, vocabulary),
        drafter=drafter,
        shards=split,
        layouts=[lay_out(pool, blocks, cache.tokens_per_block) for pool in pools],
        kv_scales=kv_scales_name(checkpoint, architecture.layers) if cache.dtype == "fp8" else "",
        limits=Limits(
            max_batch_size=config.max_batch_size,
            max_num_tokens=config.max_num_tokens,
            max_seq_len=min(max_seq_len, blocks * cache.tokens_per_block),
            chunked_prefill=config.enable_chunked_prefill,
            block_reuse=cache.enable_block_reuse,
            partial_reuse=cache.enable_partial_reuse,
            draft_slots=speculative.max_draft_len if speculative and drafter and drafter.region else 0,
            max_drafts=speculative.max_draft_len if speculative else 0,
            stages=config.pipeline_parallel_size,
        ),
    )


def build(
    blueprint: Blueprint,
    backend: Backend,
    kv: KvPool,
    report: Report,
    links: Links | None = None,
    tell: Tell | None = None,
) -> Core:
    """Loads rank 0. `links` and `tell` are its ways to any others."""
    architecture, limits, layout = blueprint.architecture, blueprint.limits, blueprint.layout
    step_tokens, captured = blueprint.step_tokens, blueprint.captured
    lookahead = blueprint.drafter.lookahead if blueprint.drafter else 0
    model = backend.load(
        blueprint.folder,
        architecture,
        kv.regions[TARGET],
        step_tokens,
        lambda share: report(f"loading weights, {share:.0%}"),
        captured,
        links,
    )
    fingerprint = Fingerprint(
        weights=model.digest,
        tokenizer=blueprint.vocabulary.digest,
        architecture=architecture.digest,
        rope=str(architecture.rope),
        quantization=architecture.quantization,
        kv_dtype="fp8" if blueprint.kv_scales else "bfloat16",
        kv_scales=blueprint.kv_scales,
        backend=backend.name,
        numerics=backend.numerics,
        grammar_engine=blueprint.grammars.fingerprint,
        protocol=PROTOCOL,
    )
    written_by = {TARGET: short_name(fingerprint)}

    speculation = None
    if blueprint.drafter and (speculative := blueprint.config.speculative_config):
        report("loading the drafter")
        # A drafter also sees the token that each of a step's answers has just gained.
        drafter, written_by[DRAFT] = blueprint.drafter.load(backend, kv, step_tokens + limits.max_batch_size)
        speculation = Speculation(
            drafter,
            speculative.max_draft_len,
            limits.max_seq_len,
            architecture.vocab_size,
            speculative.use_rejection_sampling,
            AdaptiveWidth(speculative.max_draft_len) if speculative.adaptive else None,
            captured,
        )
    for region in (region for each in blueprint.layouts for region in each.regions):
        region.fingerprint = written_by[region.name]

    counters = Counters()
    scheduler = Scheduler(BlockPool(layout.blocks, layout.tokens_per_block, lookahead), limits, counters)
    runner = Runner(model, kv, speculation, counters, tell)
    engine = Engine(scheduler, runner, not blueprint.config.disable_overlap_scheduler)
    return Core(
        engine, blueprint.vocabulary, blueprint.grammars, blueprint.layouts, fingerprint, counters, backend.progress
    )
