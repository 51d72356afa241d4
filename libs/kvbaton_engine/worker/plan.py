"""Plans a worker's ranks, pools and limits from its config and the checkpoint's headers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import Shard, shards
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.backends.native.recorder import check_tensors
from kvbaton_engine.grammar.compiler import fingerprint
from kvbaton_engine.kv_cache.groups import BF16_BYTES, FP8_BYTES, KvGroup, drafter_groups, target_groups
from kvbaton_engine.kv_cache.layout import lay_out, pool_bytes
from kvbaton_engine.kv_cache.sizing import PoolSizer
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import forward, load_architecture
from kvbaton_engine.scheduling.limits import Limits
from kvbaton_engine.speculative.setup import DrafterPlan, plan_drafter
from kvbaton_engine.weights.kv_scales import check_fp8_keys, kv_scales_name
from kvbaton_engine.weights.registry import held_bytes
from kvbaton_engine.weights.stamps import FolderStamp
from kvbaton_engine.worker.memory import (
    GPU_FRACTION,
    HOST_FRACTION,
    Memory,
    check_tier_sizes,
    free_beside_tiers,
    gpu_needs,
    pool_blocks,
)
from kvbaton_engine.worker.sizes import heaviest_rank, rank_sizes


@dataclass(frozen=True)
class WorkerPlan:
    """All that can be decided, or refused, before any weights are read."""

    config: WorkerConfig
    folder: Path
    files: FolderStamp  # the state of the model's files before any was read
    architecture: Architecture
    vocabulary: Vocabulary
    grammar_engine: str  # its name and version
    drafter: DrafterPlan | None
    shards: Sequence[Shard]  # by rank
    groups: Sequence[KvGroup]
    layouts: Sequence[KvLayout]  # by rank
    kv_scales: str  # identifies the scales of an FP8 cache; empty for a bf16 one
    limits: Limits

    @property
    def layout(self) -> KvLayout:
        """The layout of rank 0's pool, which is the only one with a drafter's KV."""
        return self.layouts[0]

    @property
    def step_tokens(self) -> int:
        return self.limits.max_num_tokens + (0 if self.limits.chunked_prefill else self.limits.max_seq_len)

    @property
    def captured(self) -> Sequence[int]:
        return self.drafter.captured if self.drafter else ()

    def check_files_unchanged(self) -> None:
        """Raises if the files changed during loading, since the config, tokenizer and weights might then not match."""
        self.files.check_unchanged()
        if self.drafter and self.drafter.files:
            self.drafter.files.check_unchanged()


def plan_worker(
    folder: Path,
    config: WorkerConfig,
    workers_on_host: int = 1,
    gpu_share: int | None = None,
    gpu_alone: int = 0,
    free_elsewhere: Sequence[int] = (),
) -> WorkerPlan:
    """Plans a worker without reading its weights.

    `gpu_share` is the bytes that each rank may take of its GPU, or None on a CPU. `gpu_alone` is what it could take
    with no other worker on the host. `free_elsewhere` has the free bytes, or the GPU share, on each of the worker's
    other hosts. Every rank's pool has the same number of blocks, so the host with the least memory decides.
    """
    files = FolderStamp(folder)
    architecture = load_architecture(folder, config.quantization, config.max_seq_len)
    vocabulary = Vocabulary.load(folder)
    cache, speculative = config.kv_cache_config, config.speculative_config
    max_seq_len = architecture.context(config.max_seq_len)
    split = shards(architecture, *config.parallel_sizes)
    grammar_engine = fingerprint(config.guided_decoding_backend)
    checkpoint = open_checkpoint(folder, architecture)
    drafter = plan_drafter(speculative, checkpoint, vocabulary, max_seq_len) if speculative else None
    element_bytes = FP8_BYTES if cache.dtype == "fp8" else BF16_BYTES
    groups = target_groups(architecture, element_bytes)
    if drafter and drafter.model:
        groups += drafter_groups(drafter.model, element_bytes)
    check_tensors(partial(forward, arch=architecture), architecture, checkpoint)
    if cache.dtype == "fp8":
        check_fp8_keys(checkpoint, architecture)
    drafter_weights = drafter.weight_bytes if drafter else 0
    limits = _limits(config, max_seq_len, drafter)

    def lay_out_ranks(blocks: Sequence[int]) -> list[KvLayout]:
        return [lay_out(groups, blocks, cache.tokens_per_block, shard) for shard in split]

    def cost(blocks: Sequence[int]) -> int:
        """The bytes that these blocks take on the fullest host, whose ranks share memory, or on the fullest GPU."""
        sizes = [pool_bytes(layout) for layout in lay_out_ranks(blocks)]
        return _most_on_a_host(sizes, config) if gpu_share is None else max(sizes)

    check_tier_sizes(cache, lay_out_ranks([1] * len(groups)))
    free = free_beside_tiers(config, workers_on_host, free_elsewhere if gpu_share is None else ())
    if gpu_share is None:
        weights = held_bytes(checkpoint)
        if config.num_hosts > 1:
            weights = _most_on_a_host([rank.weight_bytes for rank in rank_sizes(folder, config)], config)
        memory = Memory(free, weights + drafter_weights, HOST_FRACTION, workers_on_host)
    else:
        taken = gpu_needs(config, architecture, limits, heaviest_rank(architecture, split, checkpoint, drafter_weights))
        memory = Memory(min([gpu_share, *free_elsewhere]), taken, GPU_FRACTION, alone=gpu_alone)
    kinds, demand = [group.kind for group in groups], limits.demand(cache.tokens_per_block)
    sizer = PoolSizer(kinds, cost, demand, config.max_batch_size, max_seq_len)
    blocks = pool_blocks(config, sizer, memory)

    return WorkerPlan(
        config=config,
        folder=folder,
        files=files,
        architecture=architecture,
        vocabulary=vocabulary,
        grammar_engine=grammar_engine,
        drafter=drafter,
        shards=split,
        groups=groups,
        layouts=lay_out_ranks(blocks),
        kv_scales=kv_scales_name(checkpoint, architecture.layers) if cache.dtype == "fp8" else "",
        limits=replace(limits, max_seq_len=sizer.longest_sequence(blocks)),
    )


def _most_on_a_host(by_rank: Sequence[int], config: WorkerConfig) -> int:
    each = config.ranks_per_host
    return max(sum(by_rank[first : first + each]) for first in range(0, config.ranks, each))


def _limits(config: WorkerConfig, max_seq_len: int, drafter: DrafterPlan | None) -> Limits:
    return Limits(
        max_batch_size=config.max_batch_size,
        max_num_tokens=config.max_num_tokens,
        max_seq_len=max_seq_len,
        chunked_prefill=config.enable_chunked_prefill,
        block_reuse=config.kv_cache_config.enable_block_reuse,
        partial_reuse=config.kv_cache_config.enable_partial_reuse,
        draft_slots=drafter.slots if drafter else 0,
        max_drafts=drafter.max_drafts if drafter else 0,
        stages=config.pipeline_parallel_size,
    )
