"""Rotary position embeddings: their settings in config.json, and the frequencies that follow from those.

Powers and logarithms are worked out in decimal arithmetic, as those of floats may differ between platforms.
"""

import math
from dataclasses import replace
from decimal import ROUND_HALF_EVEN, Context, Decimal
from functools import cache

from kvbaton.model.architecture import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    ProportionalScaling,
    Rope,
    YarnScaling,
)
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.config import Config

_DECIMAL = Context(prec=30, rounding=ROUND_HALF_EVEN)
_THETA = 10000
_ORIGINAL = "original_max_position_embeddings"
# Any other key among rope's settings is refused, since it may change the arithmetic.
_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor", _ORIGINAL),
    *("low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
    *("short_factor", "long_factor"),
}


def rope_section(config: Config) -> str:
    """The key of the rope settings: `rope_parameters` in transformers 5, and `rope_scaling` in earlier versions."""
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def read_rope(config: Config, head_dim: int, partial_rotary: bool = False) -> Rope:
    section = config.section(key := rope_section(config))
    if unknown := sorted(name for name, value in section.items() if name not in _KEYS and value is not None):
        raise SetupError(f"{key} has {', '.join(unknown)}, which is not supported")
    kind = section.get("rope_type") or section.get("type") or "default"
    # As in transformers, the section overrides the top level, except for the original length.
    original = config.get(_ORIGINAL, section.get(_ORIGINAL) or config.get("max_position_embeddings"))
    config = config.updated(section).updated({_ORIGINAL: original})
    if key == "rope_scaling":
        _refuse_hidden_settings(config)

    if kind == "proportional":
        turning = min(int(config.number("partial_rotary_factor", 1) * head_dim // 2), head_dim // 2)
        return Rope(config.number("rope_theta", _THETA), ProportionalScaling(config.number("factor", 1), turning))
    if not partial_rotary:
        config.require("partial_rotary_factor", 1)
    share = config.number("partial_rotary_factor", 1)
    if not 2 <= (rotary_dim := int(head_dim * share)) <= head_dim or rotary_dim % 2:
        raise SetupError(f"partial_rotary_factor {share} must leave an even number of a head's {head_dim} dimensions")
    rope = Rope(config.number("rope_theta", _THETA), rotary_dim=rotary_dim if rotary_dim < head_dim else None)
    match kind:
        case "default" | "dynamic":  # dynamic scaling begins past `max_position_embeddings`, where no sequence goes
            return rope
        case "linear":
            return replace(rope, scaling=LinearScaling(config.number("factor")))
        case "llama3":
            return _read_llama3(config, rope)
        case "yarn":
            return _read_yarn(config, rope)
        case "longrope":
            return _read_longrope(config, rope, rotary_dim)
    known = "linear, dynamic, llama3, yarn, longrope and proportional"
    raise SetupError(f"{key} of type {kind} is not supported; kvbaton runs {known}")


def score_factor(config: Config) -> float:
    """The factor by which DeepSeek multiplies the attention scale when its rope is scaled."""
    rope = Config(config.section(rope_section(config)))
    if not rope.get("mscale_all_dim") or rope.get("rope_type", rope.get("type", "default")) == "default":
        return 1.0
    root = 1 + 0.1 * rope.number("mscale_all_dim") * _ln(max(rope.number("factor"), 1))
    return root * root


def read_max_positions(config: Config, rope: Rope) -> int:
    """The context length, extended by YaRN, since Qwen's users add YaRN without raising `max_position_embeddings`."""
    stated = config.count("max_position_embeddings")
    if isinstance(yarn := rope.scaling, YarnScaling):
        return max(stated, min(int(yarn.factor * yarn.original_max_positions), 2**31 - 1))
    return stated


@cache  # a backend may ask in every pass
def frequencies(rope: Rope, head_dim: int) -> list[float]:
    """Turns per position, for each pair of dimensions that turns."""
    dim = rope.rotary_dim or head_dim
    plain = [float(_DECIMAL.power(Decimal(rope.theta), _DECIMAL.divide(-i, dim))) / math.tau for i in range(0, dim, 2)]
    match scaling := rope.scaling:
        case None:
            return plain
        case LinearScaling():
            return [frequency / scaling.factor for frequency in plain]
        case Llama3Scaling():
            return [_llama3_frequency(frequency, scaling) for frequency in plain]
        case YarnScaling():
            return _yarn_frequencies(plain, rope.theta, scaling)
        case LongRopeScaling():
            return [frequency / factor for frequency, factor in zip(plain, scaling.factors, strict=True)]
        case ProportionalScaling():
            return [frequency / scaling.factor * (i < scaling.turning) for i, frequency in enumerate(plain)]


def _refuse_hidden_settings(config: Config) -> None:
    """Refuses a `rope_scaling` that would hide settings in `rope_parameters`.

    Model cards say to add `rope_scaling`, but transformers then ignores `rope_parameters`, including the model's theta.
    """
    for name, default in (("rope_theta", _THETA), ("partial_rotary_factor", 1)):
        if config.section("rope_parameters").get(name) not in (None, config.get(name, default)):
            raise SetupError(f"rope_scaling hides {name} in rope_parameters; move its keys into rope_parameters")


def _read_llama3(config: Config, rope: Rope) -> Rope:
    low, high = config.number("low_freq_factor"), config.number("high_freq_factor")
    if high < low:
        raise SetupError(f"high_freq_factor ({high}) is below low_freq_factor ({low})")
    return replace(rope, scaling=Llama3Scaling(config.number("factor"), low, high, config.count(_ORIGINAL)))


def _llama3_frequency(frequency: float, scaling: Llama3Scaling) -> float:
    turns = frequency * scaling.original_max_positions
    if turns >= scaling.high_freq_factor:
        return frequency
    if turns <= scaling.low_freq_factor:
        return frequency / scaling.factor
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return kept * frequency + (1 - kept) * frequency / scaling.factor


def _read_yarn(config: Config, rope: Rope) -> Rope:
    if rope.theta <= 1:
        raise SetupError(f"rope_theta must be over 1 for yarn, not {rope.theta}")
    factor, growth = _extension(config)
    magnitude = 1 + 0.1 * growth
    if config.get("mscale") and config.get("mscale_all_dim"):
        over, under = (1 + 0.1 * config.number(key) * growth for key in ("mscale", "mscale_all_dim"))
        magnitude = over / under
    betas = config.number("beta_fast", 32), config.number("beta_slow", 1)
    scaling = YarnScaling(factor, *betas, config.count(_ORIGINAL), config.flag("truncate", True))
    return replace(rope, scaling=scaling, magnitude=config.number("attention_factor", magnitude))


def _yarn_frequencies(plain: list[float], theta: float, scaling: YarnScaling) -> list[float]:
    def index(turns: float) -> float:
        """The index of the frequency that turns this many times in the original context."""
        return len(plain) * _ln(scaling.original_max_positions / (turns * math.tau)) / _ln(theta)

    first, last = index(scaling.beta_fast), index(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = (min(max((i - first) / (last - first or 0.001), 0), 1) for i in range(len(plain)))
    return [f * (1 - share) + f * share / scaling.factor for f, share in zip(plain, slowed, strict=True)]


def _read_longrope(config: Config, rope: Rope, rotary_dim: int) -> Rope:
    """The published rule switches to the long factors once a pass reaches past the original length.

    A token's key would then depend on how its prompt was cut into chunks. So the server's longest sequence decides.
    """
    original = config.count(_ORIGINAL, least=2)
    longest = config.max_seq_len or config.count("max_position_embeddings")
    chosen = "long_factor" if longest > original else "short_factor"
    magnitude = config.number("attention_factor", math.sqrt(1 + _extension(config)[1] / _ln(original)))
    return replace(rope, scaling=LongRopeScaling(chosen, config.numbers(chosen, rotary_dim // 2)), magnitude=magnitude)


def _extension(config: Config) -> tuple[float, float]:
    """The factor by which the context was extended, and its logarithm, which is 0 if it was not."""
    factor = config.number("factor", config.count("max_position_embeddings") / config.count(_ORIGINAL))
    return factor, _ln(max(factor, 1))


def _ln(x: float) -> float:
    return float(_DECIMAL.ln(Decimal(x)))
