"""Runs a function of one input `x` and one result `y`: on the CUDA backend, and on the torch oracle."""

import torch

from kvbaton_engine.backends.base import Span
from support.fp8 import narrowed
from support.native import noise
from support.torch_ops import TorchOps, rounded

BF16_STEP = 2**-7  # a result that is rounded to bf16 may fall to either side of the oracle's


class CudaOracle(TorchOps):
    """On a GPU, what multiplies FP8 weights is narrowed to FP8 too."""

    def linear(self, x, widths, bias=False, residual=None):
        names = list(widths)
        if self.unrounded[f"{names[0]}.weight"].element_size() > 1:
            return super().linear(x, widths, bias, residual)
        result = in_fp8(x) @ torch.cat([self.weights[f"{name}.weight"] for name in names]).T
        result += torch.cat([self.weights[f"{name}.bias"] for name in names]) if bias else 0
        return result + (0 if residual is None else residual)


def in_fp8(x):
    """Each run of 128 values of a row has the scale that takes its largest to 448."""
    runs = [(run, run.abs().amax(1, keepdim=True).clamp(min=2.0**-100)) for run in rounded(x).float().split(128, 1)]
    return torch.cat([narrowed(run * torch.tensor(448.0).div(peak)).double() * peak / 448 for run, peak in runs], 1)


def run(model, x, start=0, blocks=range(10)):
    model.run([Span([0] * len(x), start, [blocks], len(x))], x=x)
    return model.result("y")


def oracle(function, weights, x, **options):
    ops = CudaOracle({name: torch.from_numpy(w) for name, w in weights.items()}, [0] * len(x), len(x), x=x, **options)
    return function(ops)["y"].numpy(), ops


def weights_of(**shapes):
    return {name.replace("_", "."): noise(name, *shape, scale=shape[-1] ** -0.5) for name, shape in shapes.items()}
