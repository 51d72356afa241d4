"""A model's shape and constants, read from its config.json. What the engine cannot run is refused here, by name."""

import hashlib
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from kvbaton.model.files import read_json
from kvbaton.model.quantization import AT_LOAD, declared, declared_beside
from kvbaton.setup_error import SetupError

_FAMILIES = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}

# What transformers assumes where a config.json is silent.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the low frequencies by `factor`, keeps the high ones, and blends those between."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Llama3Scaling | None = None

    def __str__(self) -> str:
        if self.scaling is None:
            return f"default theta={self.theta}"
        return f"llama3 theta={self.theta} " + " ".join(f"{name}={value}" for name, value in vars(self.scaling).items())


@dataclass(frozen=True)
class CacheGroup:
    """Layers that keep the same kind of KV, and so share blocks and a block table."""

    layers: tuple[int, ...]
    window: int | None = None  # a token attends to itself and the `window - 1` before it; None for all before it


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
    family: str  # llama, qwen2 or qwen3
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
    quantization: str = ""  # such as `fp8 block`, or `AT_LOAD`; empty for none
    sliding: CacheGroup | None = None  # the layers that attend through a sliding window
    moe: Moe | None = None

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """Each layer is in one group, and no group is empty. The layers with full attention come first."""
        sliding = self.sliding or CacheGroup(())
        full = CacheGroup(tuple(layer for layer in range(self.layers) if layer not in sliding.layers))
        return tuple(group for group in (full, sliding) if group.layers)

    @property
    def digest(self) -> str:
        """Names the shape and constants."""
        left_out = ("rope", "quantization", "max_positions")  # two are fingerprinted apart; the last changes no bit
        # A field at its default is left out too, so that adding one keeps the digests of the models that lack it.
        values = [
            (f.name, value)
            for f in fields(self)
            if f.name not in left_out and (value := getattr(self, f.name)) != f.default
        ]
        return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

    def context(self, max_seq_len: int | None) -> int:
        """The most tokens in a sequence, given that setting."""
        if max_seq_len and max_seq_len > self.max_positions:
            raise SetupError(f"max_seq_len {max_seq_len} is past the {self.max_positions} positions of the model")
        return max_seq_len or self.max_positions

    @staticmethod
    def load(folder: Path, quantize: bool = False) -> "Architecture":
        """`quantize` asks for FP8 weights even if the checkpoint's are not."""
        path = folder / "config.json"
        if not path.is_file():
            raise SetupError(f"{folder} has no config.json")
        config = read_json(path)
        try:
            architecture = Architecture.from_config(config)
        except SetupError as error:
            raise SetupError(f"{path}: {error}") from None
        quantization = architecture.quantization or declared_beside(folder) or (AT_LOAD if quantize else "")
        return replace(architecture, quantization=quantization)

    @staticmethod
    def from_config(config: dict[str, Any]) -> "Architecture":
        family = _family(config)
        config = _DEFAULTS[family] | config
        _refuse_features(config, family)

        hidden_size, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
        kv_heads = _count(config, "num_key_value_heads", heads)
        head_dim = _count(config, "head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise SetupError(f"num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})")
        if head_dim % 16:
            raise SetupError(f"head_dim {head_dim} is not supported; it must be a multiple of 16")

        attention_bias = family != "qwen2" and bool(config.get("attention_bias"))
        return Architecture(
            family=family,
            layers=_count(config, "num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            hidden_size=hidden_size,
            intermediate_size=_count(config, "intermediate_size"),
            vocab_size=_count(config, "vocab_size"),
            max_positions=_count(config, "max_position_embeddings"),
            norm_eps=_positive(config, "rms_norm_eps", 1e-6),
            rope=_rope(config),
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            qk_norm=family == "qwen3",
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            quantization=declared(config),
        )


def _family(config: dict[str, Any]) -> str:
    named = config.get("architectures") or config.get("model_type")
    name = str(named[0] if named and isinstance(named, list) else named)
    family = _FAMILIES.get(name, name)
    if family not in _DEFAULTS:
        raise SetupError(f"architecture {name} is not supported; kvbaton runs {', '.join(_FAMILIES)}")
    return family


def _refuse_features(config: dict[str, Any], family: str) -> None:
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise SetupError(f"hidden_act {activation} is not supported; kvbaton runs silu")
    if config.get("rope_interleaved"):
        raise SetupError("rope_interleaved is not supported")
    if not isinstance(layer_types := config.get("layer_types") or [], list):
        raise SetupError(f"layer_types must be a list, not {layer_types!r}")
    if others := sorted({str(kind) for kind in layer_types} - {"full_attention"}):
        raise SetupError(f"layer_types {', '.join(others)} is not supported; kvbaton runs full_attention")
    # Qwen's configs name a window that is in use only if it is switched on, and only from `max_window_layers` up.
    if family != "llama" and config.get("use_sliding_window") and not layer_types:
        first = config.get("max_window_layers", 28)
        windowed = not isinstance(first, int) or _count(config, "num_hidden_layers") > first
        if windowed and config.get("sliding_window", 4096) is not None:
            raise SetupError("use_sliding_window is not supported; kvbaton runs full attention")


def _rope(config: dict[str, Any]) -> Rope:
    # transformers 5 gathers in `rope_parameters` what earlier versions spread over `rope_scaling` and the top level.
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise SetupError(f"rope_parameters must be one set of settings for all layers, not {nested!r}")
    rope = config | nested
    if (share := rope.get("partial_rotary_factor")) not in (None, 1):
        raise SetupError(f"partial_rotary_factor {share} is not supported")
    theta = _positive(rope, "rope_theta", 10000.0)
    kind = nested.get("rope_type") or nested.get("type") or "default"
    if kind == "default":
        return Rope(theta)
    if kind != "llama3":
        raise SetupError(f"rope type {kind} is not supported; kvbaton runs default and llama3")
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    if high < low:
        raise SetupError(f"high_freq_factor ({high}) is below low_freq_factor ({low})")
    original = _count(rope, "original_max_position_embeddings", config["max_position_embeddings"])
    return Rope(theta, Llama3Scaling(_positive(rope, "factor"), low, high, original))


def _count(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise SetupError(f"{key} must be a positive integer, not {value!r}")
    return value


def _positive(config: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int | float) or not 0 < value <= sys.float_info.max:
        raise SetupError(f"{key} must be a positive number, not {value!r}")
    return float(value)
