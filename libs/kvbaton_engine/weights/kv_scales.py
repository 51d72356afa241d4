"""The scales of an FP8 cache, which holds `narrow(bf16 key / scale)`, and likewise the values."""

import hashlib
import math

import numpy as np

from kvbaton.model.architecture import Architecture
from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.checkpoint import Checkpoint

# At this magnitude and above, FP8's values are about 4 apart or more, whatever the scale. Tokens' keys differ by less.
_LARGEST_KEY_BIAS = 32


def kv_scales(checkpoint: Checkpoint, layer: int) -> tuple[float, float]:
    """The scales of a layer's keys and values. They are 1 where the checkpoint has none."""

    def scale(kind: str) -> float:
        # compressed-tensors' name, ModelOpt's, and two older ones.
        endings = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale")
        names = (f"model.layers.{layer}.self_attn.{ending}" for ending in endings)
        name = next((name for name in names if name in checkpoint), None)
        if name is None:
            return 1.0
        shape = checkpoint.source(name).shape
        if math.prod(shape) != 1:
            raise SetupError(f"{name} has shape {shape}, but an FP8 cache takes one scale for a layer, not for a head")
        checkpoint.check(name, shape)
        if not 0 < (value := checkpoint.fp32(name).item()) < math.inf:
            raise SetupError(f"{name} in {checkpoint.folder} must be a positive number, not {value}")
        return value

    return scale("k"), scale("v")


def check_fp8_keys(checkpoint: Checkpoint, architecture: Architecture) -> None:
    """Refuses a model whose keys carry a bias so large that FP8 would round away what tells one token from another."""
    for layer in () if architecture.qk_norm else range(architecture.layers):
        if (name := f"model.layers.{layer}.self_attn.k_proj.bias") in checkpoint:
            checkpoint.check(name, checkpoint.source(name).shape)
            if (largest := np.abs(checkpoint.fp32(name)).max()) >= _LARGEST_KEY_BIAS:
                raise SetupError(
                    f"kv_cache_config.dtype fp8 would ruin this model's answers: {name} reaches {largest:.0f}, and FP8 "
                    "has too few digits to tell keys apart beside that; set kv_cache_config.dtype to auto"
                )


def kv_scales_name(checkpoint: Checkpoint, layers: int) -> str:
    """A short name for all the layers' KV scales, for the fingerprint."""
    scales = [kv_scales(checkpoint, layer) for layer in range(layers)]
    return "1" if set(scales) == {(1, 1)} else hashlib.sha256(repr(scales).encode()).hexdigest()[:16]
