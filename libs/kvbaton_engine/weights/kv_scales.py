"""The scales of an FP8 cache, which holds `narrow(bf16 key / scale)`, and likewise the values."""

import hashlib
import math

from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.checkpoint import Checkpoint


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


def kv_scales_name(checkpoint: Checkpoint, layers: int) -> str:
    """For the fingerprint."""
    scales = [kv_scales(checkpoint, layer) for layer in range(layers)]
    return "1" if set(scales) == {(1, 1)} else hashlib.sha256(repr(scales).encode()).hexdigest()[:16]
