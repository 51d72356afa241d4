"""What rank 0 and its children tell each other. They are pickled, over a socket pair that only the two have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import Shard
from kvbaton.v1.transfer_pb2 import GpuPool
from kvbaton_engine.backends.base import Span
from kvbaton_engine.kv_cache.block_table import BlockCopy


@dataclass(frozen=True)
class Assignment:
    """The first message to a rank."""

    shard: Shard
    config: WorkerConfig
    gpu: int  # if the worker runs on them
    folder: Path
    architecture: Architecture
    layout: bytes  # a KvLayout
    step_tokens: int
    captured: Sequence[int]
    pool: int | GpuPool  # a descriptor is inherited, as `cores_fd` is
    cores_fd: int
    rendezvous: Path
    report_s: float  # how often to say that a step is getting on


@dataclass(frozen=True, slots=True)
class Pass:
    """Each later message: one step."""

    copies: Sequence[BlockCopy]  # to be made first
    spans: Sequence[Span]


@dataclass(frozen=True)
class RankStatus:
    """From a rank, whenever it has changed."""

    pid: int
    loaded: bool = False
    progress: int = 0  # its backend's
    backend: str = ""  # its name, once loaded
    weights: str = ""  # their digest, once loaded
    expert_load: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by layer; from one rank of each stage
