"""What each rank of a worker holds of a model and of each sequence, worked out without reading any weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NoReturn

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.files import read_config
from kvbaton.model.hub import MissingWeights
from kvbaton.model.quantization import BLOCK, declared_integers
from kvbaton.model.sharding import Shard, shards
from kvbaton_engine.backends.native.packing import Packable, Weight
from kvbaton_engine.backends.native.recorder import Recorder
from kvbaton_engine.kv_cache.footprint import Footprint, footprint
from kvbaton_engine.kv_cache.groups import BF16_BYTES, FP8_BYTES, target_groups
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import forward, load_architecture
from kvbaton_engine.weights import mxfp4
from kvbaton_engine.weights.base import Format
from kvbaton_engine.weights.bf16 import BF16
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.fp8 import Fp8
from kvbaton_engine.weights.integer import LARGEST_BLOCK, RUN
from kvbaton_engine.weights.integer_at_load import IntegerAtLoad
from kvbaton_engine.weights.names import layer_of


@dataclass(frozen=True)
class RankSizes:
    """What one rank holds of the target model. A drafter is not counted."""

    weight_bytes: int
    estimated: bool  # from config.json, since the weights' files are not here
    cache: Footprint

    def __str__(self) -> str:
        parts = [
            (self.cache.token_bytes, "of KV for each token"),
            (self.cache.window_bytes, "of sliding windows for each sequence"),
            (self.cache.state_bytes, "of state for each sequence"),
        ]
        weights = f"{'about ' * self.estimated}{_size(self.weight_bytes)} of weights"
        return ", ".join([weights, *(f"{_size(count)} {what}" for count, what in parts if count)])


def rank_sizes(folder: Path, config: WorkerConfig) -> list[RankSizes]:
    arch = load_architecture(folder, config.quantization, config.max_seq_len)
    groups = target_groups(arch, FP8_BYTES if config.kv_cache_config.dtype == "fp8" else BF16_BYTES)
    try:
        checkpoint = open_checkpoint(folder, arch)
    except MissingWeights:
        checkpoint = None
    declared = _declared_format(folder, arch.quantization)

    def of(shard: Shard) -> RankSizes:
        weights = (each if checkpoint else _as_likely(each, declared) for each in _weights(arch, shard, checkpoint))
        return RankSizes(sum(each.size for each in weights), checkpoint is None, footprint(groups, shard))

    return list(map(of, shards(arch, *config.parallel_sizes)))


def heaviest_rank(arch: Architecture, split: Sequence[Shard], checkpoint: Checkpoint, drafter_bytes: int) -> int:
    """The most bytes of weights on any one rank. Rank 0 has all of the drafter's."""

    def held(shard: Shard) -> int:
        own = sum(weight.size for weight in _weights(arch, shard, checkpoint))
        return own + (drafter_bytes if shard.rank == 0 else 0)

    # Of a stage's ranks, the first has the most columns, and the first of the last group has the most experts.
    return max(held(each) for each in split if each.tensor_rank in (0, each.tensor_size - each.expert_tensor_size))


def describe_ranks(folder: Path, config: WorkerConfig) -> list[str]:
    """Describes the ranks' sizes, with one line for each run of consecutive ranks whose sizes are equal."""
    lines = []
    for sizes, run in groupby(enumerate(map(str, rank_sizes(folder, config))), key=lambda each: each[1]):
        first, *others = (rank for rank, _ in run)
        lines.append(f"ranks {first} to {others[-1]}, each: {sizes}" if others else f"rank {first}: {sizes}")
    return lines


@dataclass(frozen=True)
class _Unlinked:
    """A stand-in for `Links`, for a rank whose forward pass is recorded but never run."""

    shard: Shard

    def gather(self, *tensors: object, **named: object) -> NoReturn:
        raise RuntimeError("this rank has no others")

    send = receive = gather


def _weights(arch: Architecture, shard: Shard, checkpoint: Checkpoint | None) -> list[Packable]:
    recorder = Recorder(shard.cache_groups(arch), checkpoint, _Unlinked(shard))
    forward(recorder, arch, shard=shard)
    return recorder.weights()


def _declared_format(folder: Path, quantization: str) -> Format:
    if schemes := declared_integers(read_config(folder)).schemes:
        return IntegerAtLoad(math.gcd(schemes[0].group, LARGEST_BLOCK), schemes[0].bits, schemes[0].symmetric)
    formats = {
        "fp8": Fp8(BLOCK),
        "mxfp4": mxfp4.Mxfp4(mxfp4.BLOCK),
        "int8": IntegerAtLoad(RUN, 8, bf16_scales=True),
        "int4": IntegerAtLoad(RUN, 4, bf16_scales=True),
    }
    return formats.get(quantization.partition(" ")[0], BF16)


def _as_likely(weight: Packable, declared: Format) -> Packable:
    """Guesses a weight's format when the checkpoint's files are missing.

    Most checkpoints quantise every matrix in the layers except the MoE routers. MXFP4 is used only for experts.
    """
    name = weight.names[0]
    wanted = (
        ".experts." in name if isinstance(declared, mxfp4.Mxfp4) else layer_of(name) >= 0 and ".router." not in name
    )
    return replace(weight, format=declared) if wanted and isinstance(weight, Weight) and weight.inputs else weight


def _size(count: int) -> str:
    unit, scale = next(each for each in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if count >= each[1])
    return f"{count / scale:.{int(scale > 1)}f} {unit}"
