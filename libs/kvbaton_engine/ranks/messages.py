"""The messages that a rank receives: an assignment from the process that starts it, and then each pass from rank 0."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import Shard
from kvbaton.v1.ranks_pb2 import Pass
from kvbaton.v1.transfer_pb2 import GpuPool
from kvbaton_engine.backends.base import Pending, Span
from kvbaton_engine.kv_cache.block_table import BlockCopy

_UNREAD = -1
_ON_RANK_0 = Pending(None, 0)  # a rank is told only that there is a token, and gets its value from rank 0's device


@dataclass(frozen=True)
class Meeting:
    """How ranks on several hosts find each other."""

    leader: str  # host:port of its RankService
    interface: str  # of this host
    link_key: bytes = field(repr=False)


@dataclass(frozen=True)
class Assignment:
    """What a rank needs to start. It is pickled, and sent only over a private socket pair, never over a network."""

    shard: Shard
    config: WorkerConfig
    gpu: int  # its index; ignored on a CPU
    folder: Path
    architecture: Architecture
    layout: bytes  # a KvLayout
    step_tokens: int
    captured: Sequence[int]
    pool: int | GpuPool  # a descriptor is inherited, as `cores_fd` is
    cores_fd: int
    rendezvous: Path | Meeting  # ranks that are all on one host meet through a file
    report_s: float  # how often to report progress


def encode_pass(copies: Sequence[BlockCopy], spans: Sequence[Span]) -> bytes:
    step = Pass()
    for group, source, destination in copies:
        step.copies.add(group=group, source=source, destination=destination)
    for span in spans:
        tokens = [_UNREAD if isinstance(token, Pending) else token for token in span.tokens]
        tables = step.spans.add(tokens=tokens, start=span.start, logit_rows=span.logit_rows).tables
        for blocks in span.blocks:
            tables.add(blocks=blocks)
    return step.SerializeToString()


def decode_pass(message: bytes) -> tuple[list[BlockCopy], list[Span]]:
    step = Pass.FromString(message)
    spans = [
        Span(
            [_ON_RANK_0 if token == _UNREAD else token for token in span.tokens[:]],
            span.start,
            [table.blocks[:] for table in span.tables],
            span.logit_rows,
        )
        for span in step.spans
    ]
    return [BlockCopy(copy.group, copy.source, copy.destination) for copy in step.copies], spans
