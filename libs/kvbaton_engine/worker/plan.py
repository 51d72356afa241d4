"""What a config and a checkpoint's headers make of a worker: its split, its pools and its limits."""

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
from kvbaton_engine.kv_cache.layout import BF16_BYTES, FP8_BYTES, TARGET, RegionShape, lay_out
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import forward, load_architecture
from kvbaton_engine.scheduling.scheduler import Limits
from kvbaton_engine.speculative.setup import DrafterPlan, plan_drafter
from kvbaton_engine.weights.kv_scales import kv_scales_name
from kvbaton_engine.weights.registry import held_bytes
from kvbaton_engine.weights.stamps import FolderStamp
from kvbaton_engine.worker.memory import GPU_FRACTION, free_memory, gpu_needs, pool_blocks


@dataclass(frozen=True)
class WorkerPlan:
    """All that can be decided, or refused, before any weights are read."""

    config: WorkerConfig
    folder: Path
    files: FolderStamp  # as they were before any was read
    architecture: Architecture
    vocabulary: Vocabulary
    grammar_engine: str  # its name and version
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

    def check_files_unchanged(self) -> None:
        """For when all is loaded: the config, the tokenizer and the weights must be those of one model."""
        self.files.check_unchanged()
        if self.drafter and self.drafter.files:
            self.drafter.files.check_unchanged()


def plan_worker(
    folder: Path, config: WorkerConfig, workers_on_host: int = 1, gpu_share: int | None = None
) -> WorkerPlan:
    """`gpu_share` is the bytes that each rank may take of its GPU, if it has one."""
    files = FolderStamp(folder)
    architecture = load_architecture(folder, config.quantization == "fp8", config.max_seq_len)
    vocabulary = Vocabulary.load(folder)
    cache, speculative = config.kv_cache_config, config.speculative_config
    max_seq_len = architecture.context(config.max_seq_len)
    split = shards(architecture, *config.parallel_sizes)
    grammar_engine = fingerprint(config.guided_decoding_backend)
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
    checkpoint = open_checkpoint(folder, architecture)
    check_tensors(partial(forward, arch=architecture), architecture, checkpoint)
    weights, drafter_weights = held_bytes(checkpoint), drafter.weight_bytes if drafter else 0
    if gpu_share is None:
        taken = weights + drafter_weights
        blocks = pool_blocks(config, max_seq_len, sum(token_bytes), taken, free_memory(), workers_on_host)
    else:
        taken = gpu_needs(config, architecture, max_seq_len, weights) + drafter_weights
        blocks = pool_blocks(config, max_seq_len, max(token_bytes), taken, gpu_share, 1, GPU_FRACTION)

    return WorkerPlan(
        config=config,
        folder=folder,
        files=files,
        architecture=architecture,
        vocabulary=vocabulary,
        grammar_engine=grammar_engine,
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
