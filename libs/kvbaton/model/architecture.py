"""A model's shape and constants. Its family reads them from config.json: see `kvbaton_engine.models.registry`."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar, Self

from kvbaton.setup_error import SetupError


@dataclass(frozen=True)
class LinearScaling:
    """Slows every frequency by `factor`."""

    kind: ClassVar[str] = "linear"
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the low frequencies by `factor`, keeps the high ones, and blends those between."""

    kind: ClassVar[str] = "llama3"
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True)
class YarnScaling:
    """Keeps the frequencies that turn `beta_fast` times in the original context, and slows by `factor` those that turn
    fewer than `beta_slow` times. Between the two, the blend is linear in the index of the frequency."""

    kind: ClassVar[str] = "yarn"
    factor: float
    beta_fast: float
    beta_slow: float
    original_max_positions: int
    truncate: bool  # the blend begins and ends at whole indices


@dataclass(frozen=True)
class LongRopeScaling:
    """Slows each frequency by a factor of its own."""

    kind: ClassVar[str] = "longrope"
    chosen: str  # `short_factor` or `long_factor`
    factors: tuple[float, ...]


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the fastest frequencies turn, slowed by `factor`. They are spaced as if all of a head's dimensions did."""

    kind: ClassVar[str] = "proportional"
    factor: float
    turning: int  # how many frequencies


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling | ProportionalScaling | None = None
    magnitude: float = 1.0  # multiplies cos and sin
    rotary_dim: int | None = None  # how many of a head's dimensions turn, if not all

    def __str__(self) -> str:
        """The settings as text, which goes into the fingerprint."""
        settings = {"theta": self.theta} | (vars(self.scaling) if self.scaling else {})
        if self.magnitude != 1:
            settings["magnitude"] = self.magnitude
        if self.rotary_dim:
            settings["rotary_dim"] = self.rotary_dim
        words = [f"{name}={_digest(value) if isinstance(value, tuple) else value}" for name, value in settings.items()]
        return " ".join([self.scaling.kind if self.scaling else "default", *words])


@dataclass(frozen=True)
class CacheGroup:
    """Layers that cache the same kind of data, and so share blocks and a block table. By default, K and V."""

    vectors: ClassVar[int] = 2  # how many vectors each head caches

    layers: tuple[int, ...]
    window: int | None = None  # a token attends to itself and the `window - 1` before it; None for all before it
    kv_heads: int = 1
    head_dim: int = 1  # values in each vector
    borrowers: tuple[int, ...] = ()  # later layers that keep nothing, and attend to the KV of the last of `layers`


@dataclass(frozen=True, kw_only=True)
class LatentGroup(CacheGroup):
    """MLA's cache: one vector for each token, the same on every rank.

    The whole vector is every head's key, and its last `value_dim` values are every head's value.
    """

    vectors: ClassVar[int] = 1

    value_dim: int


@dataclass(frozen=True, kw_only=True)
class StateGroup(CacheGroup):
    """One state for each sequence, always in fp32, from gated DeltaNet layers. `kv_heads` counts their key heads.

    A key head's vector has the states of its value heads, as [value head, key_dim, value_dim]. Then it has the last
    inputs of its convolution, oldest first, as [taps - 1, its query, its key and its value heads side by side].
    Only a backend looks inside that vector, so it may keep the values in another order.
    """

    vectors: ClassVar[int] = 1

    head_dim: int = field(init=False)
    key_dim: int
    value_dim: int
    values_per_key: int  # value heads for each key head
    taps: int  # of the convolution

    def __post_init__(self) -> None:
        values = self.values_per_key * self.value_dim
        object.__setattr__(self, "head_dim", self.key_dim * values + (self.taps - 1) * (2 * self.key_dim + values))


@dataclass(frozen=True)
class Sliding:
    """The layers that attend through a sliding window."""

    layers: tuple[int, ...]
    window: int


@dataclass(frozen=True)
class Moe:
    """The mixture of experts that some layers have in place of an MLP."""

    layers: tuple[int, ...]
    experts: int  # in each of those layers
    top_k: int  # experts for each token
    intermediate_size: int  # of one expert
    renormalise: bool = True  # the weights of a token's experts sum to 1


@dataclass(frozen=True)
class Architecture:
    """The constants that all families have. A family adds its own in a subclass, and `digest` covers those too."""

    family: str  # its `model_type`
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool  # each head's query and key is normalised before the rotation
    tied_embeddings: bool
    quantization: str = ""  # such as `fp8 block`, or `int4 at load`; empty for none
    sliding: Sliding | None = None
    moe: Moe | None = None
    logits_scale: float = 1.0  # multiplies what the LM head gives
    soft_cap: float | None = None  # the logits are then soft_cap * tanh(logit / soft_cap)
    mtp_layers: int = 0  # multi-token prediction (MTP) layers that config.json declares

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """A layer is in one group at most, and no group is empty. The layers with full attention come first."""
        sliding, window = (self.sliding.layers, self.sliding.window) if self.sliding else ((), None)
        full = tuple(layer for layer in range(self.layers) if layer not in sliding)
        kinds = ((full, None), (sliding, window))
        return tuple(CacheGroup(layers, window, self.kv_heads, self.head_dim) for layers, window in kinds if layers)

    @property
    def split_widths(self) -> tuple[int, ...]:
        """The output widths of the matrices that ranks split by columns and not by heads, excluding the experts'."""
        return self.hidden_size, self.intermediate_size, self.vocab_size

    def mtp_architecture(self) -> Self:
        """The checkpoint's first MTP layer, as a model of one layer."""
        return replace(self, layers=1, moe=self.moe and replace(self.moe, layers=(0,)), mtp_layers=0)

    @property
    def digest(self) -> str:
        """A hash of the shape and constants, for the fingerprint."""
        # The first two have their own fields in the fingerprint, and the others cannot change an answer.
        left_out = ("rope", "quantization", "max_positions", "mtp_layers")
        # A field at its default is left out too, so that adding one keeps the digests of the models that lack it.
        named = [f for f in fields(self) if f.name not in left_out and getattr(self, f.name) != f.default]
        return _digest([(f.name, getattr(self, f.name)) for f in named])

    def context(self, max_seq_len: int | None) -> int:
        """The most tokens in a sequence, given that setting."""
        if max_seq_len and max_seq_len > self.max_positions:
            raise SetupError(f"max_seq_len {max_seq_len} is past the {self.max_positions} positions of the model")
        return max_seq_len or self.max_positions


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
