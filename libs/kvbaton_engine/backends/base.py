"""What the engine asks of a backend: run a model over spans of tokens, then sample and score its logits.

Every result is a function of one sequence's tokens alone. Nothing here may depend on what else is in the batch,
on how a sequence is cut into spans, on the block size or on the thread count.

A backend may only queue the work that it is given. Hidden states, drafts and their distributions then stay on its
device, and the engine passes on handles to them. In a step, only `Logits.verify` waits for a result.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import Shard
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton.v1.job_pb2 import Sampling, Token
from kvbaton_engine.kv_cache.pool import KvPool, Region
from kvbaton_engine.models.head_files import HeadFiles
from kvbaton_engine.models.ops import Ops

if TYPE_CHECKING:
    import torch

# One cache group's region of the pool: bf16 or FP8 bits, or an fp32 state. `kv_cache.pool` has its axes and strides.
KvCache = NDArray[np.uint16 | np.uint8 | np.float32]
States = NDArray[np.float32]  # hidden states, as [token, width]
DeviceStates = Any  # the same in the backend's own array type. The engine only takes slices of their rows


@dataclass(frozen=True, eq=False, slots=True)
class Pending:
    """A draft, or the distribution that it came from, which the host has not read: `array[index]` on the device.

    Its value may not be a valid token, so every call that takes one must check it. An invalid draft is never accepted.
    """

    array: Any
    index: int


TokenId = int | Pending
Distribution = NDArray[np.float32] | Pending  # probabilities by token id
Value = TypeVar("Value")


def at_hand(values: Sequence[Value | Pending]) -> Sequence[Value]:
    """Casts away `Pending`, for values that have been read, or from a backend that leaves nothing pending."""
    return cast("Sequence[Value]", values)


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. The KV of all before them is in `blocks`, and theirs is written there."""

    tokens: Sequence[TokenId]
    start: int  # the position of the first token
    # A block table for each cache group, indexed by position // block size. A block that lies wholly before the
    # first token's window must not be read: it may have been freed, and its entry is then -1.
    # So may be the entries past the last token's block.
    #
    # A state group's table has len(tokens) + 1 entries: entry i is the block for the state after i of the tokens.
    # Entry 0 is only read, and not even that at position 0, where the state is zero. Each later one is written whole,
    # unless it is -1. No block that a pass writes is named twice in it, so running the pass again changes nothing.
    blocks: Sequence[Sequence[int]]
    logit_rows: int  # how many of the last tokens get a row of logits


class Noise(IntEnum):
    """Independent streams of randomness for one position."""

    SAMPLE = 0  # the target's sample, and a draft that shares its noise
    DRAFT = 1  # this and the next two are for rejection sampling
    TEST = 2
    RESIDUAL = 3


@dataclass(slots=True)  # a frozen one takes several times as long to make, and every row has one
class Draw:
    """How to pick one token from one row of logits.

    In order: the repetition penalty, the frequency and presence penalties, the bias, the masks, temperature,
    top_k, top_p and min_p. Then the pick is the argmax of logit plus Gumbel noise, which is a hash of
    (seed, choice, position, noise, token id). Ties go to the lower id.
    """

    row: int
    sampling: Sampling
    choice: int
    position: int  # the position that the picked token will have in the sequence
    noise: int = Noise.SAMPLE  # or any other number, for a stream of its own
    # Rows of (token id, its count in the output; 0 if it is only in the prompt). None if no penalty is set.
    seen: NDArray[np.int32] | None = None
    allowed: NDArray[np.int32] | None = None  # a grammar's bitmask: token i is bit i % 32 of word i // 32
    banned: Sequence[int] = ()
    drafts: Sequence[TokenId] = ()  # the drafts before this row; penalties count them as output


# A distribution to score a token under. A row's number means the model's raw distribution. A draw means the processed
# one that it samples from.
ScoreSource = int | Draw


@dataclass(eq=False, slots=True)
class Trial:
    """All that one sequence asks of a step's logits."""

    first_row: int
    prompt: Sequence[int] = ()  # tokens to be scored and ranked, one in each row from the first on
    prompt_top: int = 0  # how many of the likeliest tokens each of their scores lists
    # Each draw in turn picks a token, until one picks a token that is not the draft at its position.
    draws: Sequence[Draw] = ()
    drafts: Sequence[TokenId] = ()
    # How many of the first draws use rejection sampling. That keeps the draft with probability p/q, or else draws from
    # the residual of p. p is the draw's distribution, so a draft that a mask forbids is rejected like any other.
    ratio_tests: int = 0
    distributions: Sequence[Distribution] = ()  # each draft's q. If there are none, each is a point mass
    logprobs: bool = False  # whether the picked tokens are scored too
    top: int = 0  # how many of the likeliest tokens each of their scores lists
    processed: bool = False  # whether they are scored under their draws' distributions, and not under the model's own

    def score_source(self, at: int) -> ScoreSource:
        """The distribution under which the token of that draw is scored."""
        return self.draws[at] if self.processed else self.draws[at].row


@dataclass(slots=True)
class Ruling:
    """The result of a `Trial`."""

    prompt: Sequence[Token] = ()
    tokens: list[Token] = field(default_factory=list)
    accepted: int = 0  # how many of them are its drafts: all, or all but the last
    failed: bool = False  # the draw after those gave no token

    def add(self, token: int | None, draft: TokenId | None) -> bool:
        """Records the next draw's token.

        Returns whether it equals the draft, in which case the next row is valid too.
        """
        if token is None:
            self.failed = True
            return False
        self.tokens.append(Token(id=token))
        self.accepted += token == draft
        return token == draft


class Logits(Protocol):
    """The rows that a forward pass was asked for, in span order. Valid until that model's next pass.

    A draw gives no token if its row is not finite, or if every token is masked.
    """

    def sample(self, draws: Sequence[Draw]) -> Sequence[TokenId | None]:
        """A token for each draw; None if it is already known that there is none."""

    def distributions(self, draws: Sequence[Draw]) -> Sequence[Distribution]:
        """The probabilities that `sample` draws from: one-hot if greedy, and all 0 if it gives no token."""

    def verify(self, trials: Sequence[Trial]) -> list[Ruling]:
        """Waits for the device, and reads from it once."""


class Links(Protocol):
    """Communication with the other ranks. In every pass, each op of the same name in `Ops` becomes one of these calls.

    They take [row, column] on the rank's device, with any strides. A gather is made even if it has no rows.
    """

    @property
    def shard(self) -> Shard: ...

    def gather(self, x: "torch.Tensor | States", out: "torch.Tensor | States") -> None: ...

    def send(self, x: "torch.Tensor | States") -> None: ...

    def receive(self, out: "torch.Tensor | States") -> None: ...


class Model(Protocol):
    @property
    def digest(self) -> str:
        """Names the weights by their contents, however they are sharded and wherever they lie."""

    def forward(self, spans: Sequence[Span]) -> Logits: ...

    def run(self, spans: Sequence[Span]) -> None:
        """The same pass, for a rank that has no logits or no use for them."""

    def states(self, *names: str) -> DeviceStates:
        """A copy of results of the last pass, side by side. `hidden.N` has each token's input to a captured layer N."""

    def result(self, name: str) -> States:
        """One such result, read to the host. It is for checks, and no step calls it."""

    def read(self, results: Sequence[Pending]) -> list[Any]:
        """Reads pending values to the host, all at once.

        A token is an int (-1 if there was none), a distribution an array.
        """

    def expert_load(self) -> NDArray[np.int64]:
        """The tokens routed so far, as [one of the shard's `moe_layers`, expert]. Any thread may ask."""


def load_by_layer(model: Model, architecture: Architecture, shard: Shard) -> dict[int, Sequence[int]]:
    """`expert_load`, keyed by the layers' numbers in the whole model."""
    return dict(zip(shard.moe_layers(architecture), model.expert_load().tolist(), strict=True))


HeadFunction = Callable[[Ops[Any], Any], Mapping[str, Any]]  # a model function that also takes its head


class HeadProgram(Protocol):
    """One of a head's functions. Each of its inputs is given as [token, width]."""

    def forward(self, spans: Sequence[Span], **inputs: DeviceStates) -> Logits:
        """Runs a function that returns `logits`."""

    def launch(self, spans: Sequence[Span], **inputs: DeviceStates) -> None:
        """Runs a function whose logits, if any, are not needed."""

    def states(self, *names: str) -> DeviceStates:
        """As in `Model`. A result that has only the logit rows may be padded past them."""

    def result(self, name: str) -> States: ...


class HeadModel(Protocol):
    """A head's functions, loaded. They share its KV."""

    @property
    def digest(self) -> str: ...

    @property
    def programs(self) -> Mapping[HeadFunction, HeadProgram]: ...

    def spread(self, logits: Any, rows: Sequence[int], bias: Any = None) -> Logits:
        """Takes those rows of `logits`, adds the rows of `bias`, and maps the head's token ids to the target's.

        The result is valid until the next call.
        """

    def join(self, parts: Sequence[DeviceStates]) -> DeviceStates:
        """The rows of each, one after another."""


class Backend(Protocol):
    @property
    def name(self) -> str:
        """The backend's name in the fingerprint. Backends with the same name and `numerics` give the same bits."""

    @property
    def numerics(self) -> int: ...

    @property
    def device(self) -> str:
        """The device, as torch names it."""

    @property
    def asynchronous(self) -> bool:
        """Whether its calls only queue their work, in which case waiting to read a result leaves the device idle."""

    @property
    def summary(self) -> str:
        """What runs the model, for the log. Like `name`, it is settled once the target is loaded."""

    def progress(self) -> int:
        """A counter that keeps rising during a pass, so that a hang can be detected. Any thread may read it."""

    def gpu(self, rank: int) -> str:
        """The UUID of the GPU for the pool of this host's `rank`th rank; empty for the host's memory."""

    def gpu_share(self, ranks_on_host: int) -> int | None:
        """The bytes of its GPU that a rank may take; None without one."""

    def kv_pool(self, layout: KvLayout, memory: Any) -> KvPool:
        """Wraps the memory that the sidecar shared as a pool with this layout."""

    def load(
        self,
        folder: Path,
        architecture: Architecture,
        kv: Sequence[Region],
        max_tokens: int,
        progress: Callable[[float], None],
        capture: Sequence[int] = (),
        links: Links | None = None,
    ) -> Model:
        """Loads a model for passes of at most `max_tokens` tokens, calling `progress` with the share that is done.

        `kv` has a region for each of the architecture's cache groups, with that group's layers in order. With `links`,
        it loads only their shard, and a region has only that shard's layers and heads: it may have no layers at all.
        """

    def load_head(
        self, head: HeadFiles, functions: Sequence[HeadFunction], kv: Sequence[Region], max_tokens: int
    ) -> HeadModel: ...
