"""The ops that a model is written in.

A model is a function that takes `Ops` and returns its results by name. It names its weights without the `.weight` or
`.bias`, and the backend finds, checks and lays them out. A backend may call the function once and replay what it did,
so the function must not look at values. It may also fuse ops that follow each other.

A tensor has a row for each token of the pass. Sums are in fp32. What goes into a matrix product is first rounded to
bf16, and so are the results of `rms_norm`, `glu`, `attend` and `concat`.

Where a width is given as `Columns`, only those columns of the weight are loaded and computed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from kvbaton.model.sharding import Columns

Tensor = TypeVar("Tensor")
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms over each head's query and key, before the rotation."""

    query: str
    key: str
    eps: float
    offset: float = 0.0  # as in `rms_norm`


@dataclass(frozen=True)
class Experts:
    """One layer's mixture of experts.

    The router is `{name}.router`. Expert e is `{name}.experts.{e}.gate_proj`, `.up_proj` and `.down_proj`.
    """

    name: str
    count: int
    top_k: int
    width: int  # one expert's intermediate size, whole
    renormalise: bool  # the weights of a token's experts sum to 1


class Ops(Protocol[Tensor]):
    def input(self, name: str, width: int) -> Tensor:
        """Rows that the caller gives with each pass, such as another model's hidden states."""

    def embed(self, name: str, vocab_size: int, width: int | Columns) -> Tensor:
        """The embeddings of the pass's tokens."""

    def angles(self, frequencies: Sequence[float], magnitude: float = 1.0) -> Tensor:
        """cos and sin at each token's position, times `magnitude`, for frequencies in turns per position."""

    def rms_norm(self, x: Tensor, name: str, eps: float, offset: float = 0.0) -> Tensor:
        """`offset` is added to the weight, in fp32."""

    def linear(
        self, x: Tensor, widths: Mapping[str, int | Columns], bias: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        """The outputs of the named projections, side by side, plus `residual`."""

    def glu(
        self, x: Tensor, gate: str, up: str, width: int | Columns, bias: bool = False, activation: Activation = "silu"
    ) -> Tensor:
        """activation(gate(x)) * up(x)."""

    def moe(self, x: Tensor, experts: Experts) -> Tensor:
        """This rank's columns of the weighted sum of each row's experts, which are SiLU-gated MLPs. `x` is whole.

        The router's logits and their softmax are in fp32, and a tie goes to the lower index. A row's experts are
        summed in ascending order of index, however ranks share them.
        """

    def norm_heads(self, qkv: Tensor, norms: HeadNorms) -> Tensor:
        """Normalises each head's query and key. The result may go only to `rotate`, `attend` or `store_kv`."""

    def rotate(self, qkv: Tensor, angles: Tensor) -> Tensor:
        """With n frequencies, turns dimensions i and i + n of each head's query and key, for each i below n.

        Dimensions past those are left alone. The result may go only to `attend` or `store_kv`.
        """

    def store_kv(self, kv: Tensor, layer: int) -> None:
        """Only writes keys and values, as `attend` does. `kv` has no queries."""

    def attend(self, qkv: Tensor, layer: int, scale: float, causal: bool = True) -> Tensor:
        """Writes every span's keys and values to that layer of the cache, and then attends to them as stored.

        `scale` multiplies the scores. The window is that of the layer's cache group. `layer` counts from the model's
        first, whatever stage the cache belongs to. The cache's shape says where in `qkv` the queries end.
        Unless it is `causal`, a token also sees the rest of its span. That is for drafters alone.
        """

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def columns(self, x: Tensor, columns: Columns) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts side by side."""

    def select(self, x: Tensor) -> Tensor:
        """Only the rows that want logits."""

    def gather(self, x: Tensor, width: int) -> Tensor:
        """The `x` of each rank of this stage, side by side, which makes `width`. With one rank, `x` itself."""

    def send(self, x: Tensor) -> None:
        """To the next stage, which receives in the order of sending."""

    def receive(self, width: int) -> Tensor:
        """From the stage before, in fp32, with a row for each token."""
