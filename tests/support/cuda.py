"""Runs the CUDA backend: on the GPU under `make test-gpu`, and otherwise on CPU tensors in Triton's interpreter."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

from kvbaton.config import WorkerConfig
from kvbaton_engine.backends.cuda import CudaBackend
from kvbaton_engine.backends.cuda.graphs import GraphSizes
from kvbaton_engine.backends.cuda.logits import CudaLogits
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.checkpoint import Checkpoint

ON_GPU = os.environ["KVBATON_BACKEND"] == "cuda"
DEVICE = "cuda:0" if ON_GPU else "cpu"
FP8 = torch.float8_e4m3fn

if os.environ.get("TRITON_INTERPRET") == "1":
    import support.interpreter  # noqa: F401


def backend(graphs=(), attention=None, **keys):
    """Its graphs are of these sizes. The interpreter has their padding and buffers, but reruns the Python."""
    return CudaBackend(DEVICE, WorkerConfig(**keys), GraphSizes(graphs), attention or ("auto" if ON_GPU else "triton"))


def stale_cache(tokens, tokens_per_block=32, layers=1, kv_heads=1, head_dim=16, dtype=torch.bfloat16):
    """Full of NaN, and with a gap after each block, as where the pool also holds a drafter's KV."""
    shape = (layers, 2, kv_heads, tokens_per_block, head_dim)
    pool = torch.full((math.ceil(tokens / tokens_per_block), math.prod(shape) + 32), torch.nan).to(dtype).to(DEVICE)
    return pool[:, : math.prod(shape)].unflatten(1, shape)


def compile_function(function, weights, kv=None, max_tokens=320):
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, Path(folder) / "model.safetensors")
        kv = stale_cache(max_tokens) if kv is None else kv
        return backend().compile(function, Weights(Checkpoint(Path(folder)), kv.device), kv, max_tokens)


def load_model(folder, tokens_per_block=32, pool_tokens=512, dtype=torch.bfloat16, on=None, quantize=False, **options):
    """The model and its KV cache."""
    arch = load_architecture(folder, quantize)
    kv = stale_cache(pool_tokens, tokens_per_block, arch.layers, arch.kv_heads, arch.head_dim, dtype)
    return (on or backend()).load(folder, arch, [kv], 320, lambda _: None, **options), kv


def given_logits(rows):
    return CudaLogits(torch.from_numpy(np.atleast_2d(np.array(rows, np.float32))).to(DEVICE))
