"""Runs the CUDA backend: on the GPU under `make test-gpu`, and otherwise on CPU tensors in Triton's interpreter."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np
import torch

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import CacheGroup
from kvbaton.model.sharding import WHOLE
from kvbaton_engine.backends.cuda import CudaBackend
from kvbaton_engine.backends.cuda.graphs import GraphSizes, cuda_capture
from kvbaton_engine.backends.cuda.logits import CudaLogits
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.checkpoint import Checkpoint
from support.native import save_weights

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


def compile_function(function, weights, kv=None, max_tokens=320, window=None, links=None, graphs=()):
    with tempfile.TemporaryDirectory() as folder:
        save_weights(weights, folder)
        kv = stale_cache(max_tokens) if kv is None else kv
        loaded, caches = Weights(Checkpoint(Path(folder)), kv.device), [(CacheGroup((0,), window), kv)]
        model = backend().compile(function, loaded, caches, max_tokens, links=links)
    if graphs:
        model.capture(GraphSizes(graphs), cuda_capture() if ON_GPU else lambda action: action)
    return model


def stale_caches(arch, tokens, tokens_per_block=32, dtype=torch.bfloat16, shard=WHOLE):
    """One for each cache group."""
    counts = (len(set(group.layers) & set(shard.layers(arch))) for group in arch.cache_groups)
    return [stale_cache(tokens, tokens_per_block, n, len(shard.kv_heads(arch)), arch.head_dim, dtype) for n in counts]


def load_model(folder, tokens_per_block=32, pool_tokens=512, dtype=torch.bfloat16, on=None, quantize=False, **options):
    """The model, and its KV cache for each cache group."""
    arch = load_architecture(folder, quantize)
    kv = stale_caches(
        arch, pool_tokens, tokens_per_block, dtype, options["links"].shard if "links" in options else WHOLE
    )
    return (on or backend()).load(folder, arch, kv, 320, lambda _: None, **options), kv


def given_logits(rows):
    return CudaLogits(torch.from_numpy(np.atleast_2d(np.array(rows, np.float32))).to(DEVICE))
