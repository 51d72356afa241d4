"""Runs one rank's part of a model by itself, on a small cache of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.model.architecture import StateGroup
from kvbaton.model.sharding import Shard
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.batch import Batch, Caches
from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.device import Heartbeat
from kvbaton_engine.backends.cuda.graphs import Action, graph_capture
from kvbaton_engine.backends.cuda.launcher import BATCH_SIZES, Choices, Launcher
from kvbaton_engine.backends.cuda.ops import CudaOps, ModelFunction
from kvbaton_engine.backends.cuda.tables import BatchLimits
from kvbaton_engine.backends.cuda.weights import Weights

TOKENS = 160  # in the sequence that is tried. Long ones are left to `AttentionTrial`, which needs only one layer.
_GRAPH_ROWS = 16
# How that sequence is cut: each chunk's end, the tokens of another sequence before it, and whether a graph runs it.
_CHUNKS = ((37, 0, False), (38, 0, False), (43, 2, True), (44, 0, True), (60, 3, False), (TOKENS, 37, False))


@dataclass(frozen=True)
class Subject:
    """What is to be checked. Of the caches, only the shapes and the types matter."""

    function: ModelFunction
    weights: Weights
    caches: Caches
    shard: Shard
    max_tokens: int
    chip: Chip
    graphs: bool

    @property
    def device(self) -> torch.device:
        return self.caches[0][1].device


def invariance_fault(subject: Subject, plain: Choices, choices: Choices) -> str:
    """Compares a sequence in chunks under `choices` with one prefill under `plain`. Empty if no bit differs."""
    expected = Rig(subject, Launcher(subject.chip, plain)).prefill()
    rig, start = Rig(subject, Launcher(subject.chip, choices)), 0
    for index, (end, mates, in_graph) in enumerate(_CHUNKS):
        in_graph &= subject.graphs
        for name, rows in rig.chunk(index, start, end, mates, in_graph).items():
            if not same_bits(rows, expected[name][start:end]):
                where = "in a graph" if in_graph else f"in a pass of {mates + end - start} tokens"
                return f"the {name} of tokens {start} to {end - 1}, {where}, differ from those of one prefill"
        start = end
    return ""


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))


class Rig:
    def __init__(self, subject: Subject, launcher: Launcher) -> None:
        self._function, self._device = subject.function, subject.device
        caches = []
        for group, kv in subject.caches:  # room for two sequences, or for one's states before and after a pass
            blocks = 2 if isinstance(group, StateGroup) else 2 * -(-TOKENS // kv.shape[4])
            caches.append((group, kv.new_full((blocks, *kv.shape[1:]), torch.nan)))
        most = BATCH_SIZES[-1]
        self.batch = Batch(caches, BatchLimits(most, -(-most // TOKENS)))
        self._ops = _AloneOps(self.batch, subject.weights, subject.shard, launcher)
        self.attentions = self._ops.attentions
        self._graph: Action | None = None
        self._replayed: Mapping[str, Tensor] = {}
        self.batch.rehearse(1)
        with launcher.unwatched():  # this loads the weights, and finds the vocabulary's size
            self._launch()
        self._tokens = torch.randint(self._ops.vocab_size, (2 * TOKENS,), generator=_seeded()).tolist()

    def prefill(self) -> Mapping[str, Tensor]:
        """The results of the whole sequence."""
        return self._run([self._span(0, TOKENS)])

    def fill(self, rows: int) -> None:
        """A pass of so many rows. Its spans all write the same KV to the same blocks."""
        starts = range(0, rows, TOKENS)
        self._run([self._span(0, min(TOKENS, rows - at), logits=at == 0) for at in starts])

    def chunk(self, index: int, start: int, end: int, mates: int, in_graph: bool) -> Mapping[str, Tensor]:
        """The results of the sequence's next tokens."""
        spans = [self._span(0, mates, other=True), self._span(start, end, states=(index % 2, 1 - index % 2))]
        results = self._replay(spans) if in_graph else self._run(spans)
        return {name: rows[mates : mates + end - start] for name, rows in results.items()}

    def _span(
        self, start: int, end: int, logits: bool = True, other: bool = False, states: tuple[int, int] = (-1, -1)
    ) -> Span:
        """`states` are the blocks of the states before and after it."""
        tables: list[Sequence[int]] = []
        for each in self.batch.groups:
            if isinstance(each.group, StateGroup):
                tables.append([states[0], *[-1] * (end - start - 1), states[1]])
            else:
                tables.append(range(len(each.kv) // 2 * other, len(each.kv)))
        return Span(self._tokens[TOKENS * other :][start:end], start, tables, (end - start) * logits)

    def _run(self, spans: Sequence[Span]) -> Mapping[str, Tensor]:
        self.batch.load(spans, self._ops.vocab_size)
        self._ops.plan()
        return self._launch()

    def _replay(self, spans: Sequence[Span]) -> Mapping[str, Tensor]:
        def launch() -> None:
            self._replayed = self._launch()

        if self._graph is None:
            self.batch.rehearse(_GRAPH_ROWS)
            self._ops.plan()
            launch()  # a kernel's first launch compiles it, which cannot be captured
            self._graph = graph_capture(self._device)(launch)
        self.batch.load(spans, self._ops.vocab_size, _GRAPH_ROWS)
        self._ops.plan()
        self._graph()
        return self._replayed

    def _launch(self) -> Mapping[str, Tensor]:
        self._ops.sent = []
        results = self._ops.run(self._function)
        return {**results, **{f"states {n} for the next stage": states for n, states in enumerate(self._ops.sent)}}


class _AloneOps(CudaOps):
    """What would come from other ranks or from the caller is made up, as a function of each token's own row."""

    def __init__(self, batch: Batch, weights: Weights, shard: Shard, launcher: Launcher) -> None:
        super().__init__(batch, weights, shard, launcher, Heartbeat(batch.device))
        self.sent: list[Tensor] = []
        self._by_position: dict[int, Tensor] = {}  # by width

    def input(self, name: str, width: int) -> Tensor:
        return self.receive(width)

    def gather(self, x: Tensor, width: int) -> Tensor:
        return x.repeat(1, -(-width // x.shape[1]))[:, :width].contiguous() if x.shape[1] < width else x

    def send(self, x: Tensor) -> None:
        self.sent.append(x)

    def receive(self, width: int) -> Tensor:
        if width not in self._by_position:
            self._by_position[width] = torch.randn(TOKENS, width, generator=_seeded()).to(self._batch.device)
        return self._by_position[width].index_select(0, self._batch.positions)


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
