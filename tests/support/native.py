"""Runs model functions on the native backend, as the tests of the kernels and of the models need it."""

import hashlib
import math
import shutil
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from kvbaton.model.architecture import CacheGroup, StateGroup
from kvbaton.v1.job_pb2 import Sampling
from kvbaton_engine import _native
from kvbaton_engine.backends.base import Draw, Span
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.checkpoint import Checkpoint

INSTRUCTION_SETS = _native.instruction_sets()
NAN, FP8_NAN = 0x7FC0, 0x7F
_ENVIRONMENT = threading.Lock()  # ranks that run as threads make their backends at once


def noise(label, *shape, scale=1.0):
    """Bell-shaped, with a deviation of about `scale`, and the same bits under any numpy on any platform."""
    draws = np.frombuffer(hashlib.shake_128(str(label).encode()).digest(6 * math.prod(shape)), "<i2")
    return (draws.reshape(*shape, 3).sum(-1) / 32768 * scale).astype(np.float32)


def backend(isa=None, threads=2, **options):
    with _ENVIRONMENT, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVBATON_ISA", isa or INSTRUCTION_SETS[0])
        return NativeBackend(threads, **options)


def stale_cache(tokens, tokens_per_block=32, layers=1, kv_heads=1, head_dim=16, fp8=False):
    group = CacheGroup(tuple(range(layers)), None, kv_heads, head_dim)
    return stale_region(group, math.ceil(tokens / tokens_per_block), tokens_per_block, fp8)


def stale_region(group, blocks, tokens_per_block=32, fp8=False):
    """For any kind of cache group. It is full of NaN, and has a gap after each block, as if others' KV lay there."""
    stale = np.uint8(FP8_NAN) if fp8 else np.uint16(NAN)
    if isinstance(group, StateGroup):
        stale, tokens_per_block = np.float32("nan"), 1
    shape = (group.kv_heads, len(group.layers), group.vectors, tokens_per_block, group.head_dim)
    pool = np.full((blocks, math.prod(shape) + 24), stale)
    return pool[:, : math.prod(shape)].reshape(blocks, *shape).transpose(0, 2, 3, 1, 4, 5)


def save_weights(weights, folder):
    """From a checkpoint's folder, or from arrays by name. There, uint8 stands for e4m3, which numpy lacks."""
    if isinstance(weights, Path):
        shutil.copytree(weights, folder, dirs_exist_ok=True)
        return
    data = save(weights)
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U8"', b'"F8_E4M3"')
    (Path(folder) / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


def saved(weights):
    """A checkpoint in a folder that lasts as long as it does. Compiling one again is much quicker than a new one."""
    folder = tempfile.mkdtemp()
    save_weights(weights, folder)
    checkpoint = Checkpoint(Path(folder))
    weakref.finalize(checkpoint, shutil.rmtree, folder)
    return checkpoint


def compile_function(function, weights, kv=None, max_tokens=640, on=None, **options):
    checkpoint = weights if isinstance(weights, Checkpoint) else saved(weights)
    kv = stale_cache(max_tokens) if kv is None else kv
    return (on or backend()).compile(function, checkpoint, kv, max_tokens, lambda _: None, **options)


def load_model(
    folder, tokens_per_block=32, pool_tokens=1024, max_tokens=640, on=None, quantize=None, fp8_kv=False, **options
):
    """The model and its KV cache."""
    arch = load_architecture(folder, quantize)
    kv = stale_cache(pool_tokens, tokens_per_block, arch.layers, arch.kv_heads, arch.head_dim, fp8_kv)
    return (on or backend()).load(folder, arch, [kv], max_tokens, lambda _: None, **options), kv


def given_logits(rows, on=None):
    """The backend's `Logits`, holding these rows."""
    rows = np.atleast_2d(np.asarray(rows, np.float32))
    model = compile_function(lambda ops: {"logits": ops.input("x", rows.shape[1])}, {}, max_tokens=len(rows), on=on)
    return model.forward([Span([0] * len(rows), 0, [range(math.ceil(len(rows) / 32))], len(rows))], x=rows)


def draw(row=0, choice=0, position=0, noise=0, seen=None, allowed=None, banned=(), **sampling):
    sampling = Sampling(**{"temperature": 1, "top_p": 1, "repetition_penalty": 1} | sampling)
    counts = np.array(list(seen.items()), np.int32) if seen else None
    return Draw(row, sampling, choice, position, noise, counts, allowed, banned)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def digest(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
