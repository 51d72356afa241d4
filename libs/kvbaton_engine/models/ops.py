"""The ops that a model is written in.

A model is a function that takes `Ops` and returns its results by name. It names its weights without the `.weight` or
`.bias`, and the backend finds, checks and lays them out. A backend may call the function once and replay what it did,
so the function must not look at values. It may also fuse ops that follow each other.

A tensor has a row for each token of the pass. Sums are in fp32. What goes into a matrix product is first rounded to
bf16, and so are the results of `rms_norm`, `glu`, `head_linear`, `attend`, `attend_shared` and `concat`. Any other
result is fp32.

Where a width is given as `Columns`, only those columns of the weight are loaded and computed. A `Vector` has its
tensor's whole name, and is not rounded to bf16.

An op that is given a `layer` takes the number and the size of its heads from that layer's cache group.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from kvbaton.model.sharding import Columns
from kvbaton_engine.weights.names import Vector

Tensor = TypeVar("Tensor")
Activation = Literal["silu", "gelu_tanh"]
GateActivation = Literal["silu", "gelu_tanh", "sigmoid"]


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms over each head's query and key, before the rotation."""

    query: str
    key: str
    eps: float
    offset: float = 0.0  # as in `rms_norm`


@dataclass(frozen=True)
class ClampedSwiglu:
    """With g = min(gate, limit) and u = clamp(up, -limit, limit), gives g * sigmoid(alpha * g) * (u + 1)."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class GroupedSigmoid:
    """Routing by s = sigmoid(logit), in fp32. An expert is ranked by s + bias, and weighted by s alone.

    The experts fall into equal runs of two or more. A run is ranked by the sum of its two best experts' s + bias, and
    only the experts of the best runs can be picked. Of equal runs the lower wins. Renormalising adds 1e-20 to the sum.
    """

    bias: Vector  # for each expert
    groups: int
    top_groups: int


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
    activation: Activation | ClampedSwiglu = "silu"
    bias: bool = False  # each of an expert's three projections has one
    routing: GroupedSigmoid | None = None  # None ranks by the logits, and weights by their softmax over all experts
    scales: Vector | None = None  # for each expert, a factor on its weight, applied after renormalising


@dataclass(frozen=True)
class DeltaWeights:
    """The small weights of one gated DeltaNet layer, for this rank's heads."""

    convolution: Vector  # [column of qkv, tap]; the last tap multiplies the newest token
    a_log: Vector  # for each value head
    dt_bias: Vector  # for each value head


class Ops(Protocol[Tensor]):
    def input(self, name: str, width: int) -> Tensor:
        """Rows that the caller gives with each pass, such as another model's hidden states."""

    def embed(self, name: str, vocab_size: int, width: int | Columns) -> Tensor:
        """The embeddings of the pass's tokens."""

    def angles(self, frequencies: Sequence[float], magnitude: float = 1.0) -> Tensor:
        """cos and sin at each token's position, times `magnitude`, for frequencies in turns per position."""

    def rms_norm(
        self, x: Tensor, name: str | None, eps: float, offset: float = 0.0, head_dim: int | None = None
    ) -> Tensor:
        """`offset` is added to the weight, in fp32. With no `name`, the weight is 1.

        With `head_dim`, a multiple of 16, each run of so many columns is normalised alone, and all share one weight.
        """

    def linear(
        self, x: Tensor, widths: Mapping[str, int | Columns], bias: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        """The outputs of the named projections, side by side, plus `residual`."""

    def head_linear(self, x: Tensor, name: str, heads: Columns, outputs: int, kept: int = 0) -> Tensor:
        """A product for each head of `x`, which has `heads.width` of them, by that head's own matrix.

        A head's result is its first `kept` columns as they are, and then `outputs` made from its other columns. The
        weight is [heads.total * outputs, those columns], and is always held in bf16. All sizes are multiples of 16.
        """

    def glu(
        self, x: Tensor, gate: str, up: str, width: int | Columns, bias: bool = False, activation: Activation = "silu"
    ) -> Tensor:
        """activation(gate(x)) * up(x)."""

    def moe(self, x: Tensor, experts: Experts, logits: Tensor | None = None) -> Tensor:
        """This rank's columns of the weighted sum of each row's experts, which are gated MLPs. `x` is whole.

        `logits` has a column for each expert. By default it is the product of `x` and the router, with no bias.
        The router's logits and their softmax are in fp32, and a tie goes to the lower index. A row's experts are
        summed in ascending order of index, however ranks share them.
        """

    def norm_heads(self, qkv: Tensor, norms: HeadNorms) -> Tensor:
        """Normalises each head's query and key. The result may go only to `rotate`, `attend` or `store_kv`."""

    def rotate(self, qkv: Tensor, angles: Tensor) -> Tensor:
        """With n frequencies, turns dimensions i and i + n of each head's query and key, for each i below n.

        Dimensions past those are left alone. The result may go only to `attend`, `attend_shared` or `store_kv`.
        """

    def store_kv(self, kv: Tensor, layer: int) -> None:
        """Only writes keys and values, as `attend` does. `kv` has no queries."""

    def attend(self, qkv: Tensor, layer: int, scale: float, causal: bool = True, sinks: Vector | None = None) -> Tensor:
        """Writes every span's keys and values to that layer of the cache, and then attends to them as stored.

        `scale` multiplies the scores. The window is that of the layer's cache group. `layer` counts from the model's
        first, whatever stage the cache belongs to. The cache's shape says where in `qkv` the queries end.
        Unless it is `causal`, a token also sees the rest of its span. That is for drafters alone.

        `sinks` has one more score for each of this rank's query heads. It is not scaled, and joins the softmax with a
        value of zero.

        In a `LatentGroup`, `qkv` ends with one key and no value: the value is the key's last `value_dim` dimensions,
        so each head gives that many. An FP8 cache holds all of it under the key's scale.
        """

    def attend_shared(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        """Causal attention to what `layer` has already written in this pass. It writes nothing.

        `queries` may come from `rotate`. It may have only the rows of `select`, and its angles then do too.
        """

    def gated_delta(self, qkv: Tensor, ba: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        """A causal convolution and then the gated delta rule, on the state of a layer in a `StateGroup`.

        `qkv` has this rank's query heads, then its key heads, then its value heads. `ba` has a b for each value head,
        and then an a for each. Value head h uses the query and the key of head h // values_per_key. Tokens are taken
        one at a time, all in fp32, so the state is the same however a sequence is cut into spans:

            q, k, v = silu(the sum over the taps, oldest first, of tap * qkv at that token; 0 before the first token)
            k = k / sqrt(sum(k * k) + 1e-6);  q = q / sqrt(sum(q * q) + 1e-6) / sqrt(key_dim)
            S = S * exp(-exp(a_log) * softplus(a + dt_bias))     [key_dim, value_dim]; 0 before the first token
            S = S + outer(k, sigmoid(b) * (v - k @ S))
            result = q @ S                                       [value heads * value_dim]
        """

    def scale(self, x: Tensor, factor: float | Vector) -> Tensor:
        """x * factor. A `Vector` must have exactly one value."""

    def gate(self, x: Tensor, gate: Tensor, activation: GateActivation) -> Tensor:
        """x * activation(gate). `gate` is as wide as `x`, or has one column."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap)."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def columns(self, x: Tensor, columns: Columns) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts side by side."""

    def select(self, x: Tensor) -> Tensor:
        """Only the rows that want logits."""

    def gather(self, x: Tensor, width: int) -> Tensor:
        """The `x` of each rank of this stage, side by side, which makes `width`. With one rank, `x` itself."""

    def send(self, x: Tensor) -> None:
        """Sends `x` to the next pipeline stage, which receives tensors in the order in which they were sent."""

    def receive(self, width: int) -> Tensor:
        """Receives a tensor from the previous pipeline stage, in fp32, with a row for each token."""
