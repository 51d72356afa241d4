"""Workers pair on `numerics`, so one value of it must mean the same bits in every build, on every platform."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from kvbaton.model.architecture import Architecture, Llama3Scaling, Rope
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.native import NativeBackend, packing
from kvbaton_engine.backends.native.recorder import Recorder
from kvbaton_engine.models.registry import forward
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.fp8 import narrow
from support.native import INSTRUCTION_SETS, backend, compile_function, draw, noise, save_weights, stale_cache

# Never edit an entry. If a change is meant to move bits, raise NativeBackend.numerics and add one.
DIGESTS = {1: "f14e7c607ca3a4d7"}
FP8_DIGESTS = {1: "292ed8e5d4db3ef1"}
INTEGER_DIGESTS = {1: "53e4b21df9ae134c"}
PACKINGS = {1: ["a53621537724e489", "64df07ad7ac5d415", "adb5cf841da6786e"]}  # likewise, by packing.VERSION

ARCH = Architecture(
    family="qwen3",
    layers=2,
    heads=6,
    kv_heads=2,
    head_dim=48,
    hidden_size=72,
    intermediate_size=100,
    vocab_size=1003,
    max_positions=512,
    norm_eps=1e-5,
    rope=Rope(500000.0, Llama3Scaling(8.0, 1.0, 4.0, 64)),
    qkv_bias=True,
    output_bias=True,
    mlp_bias=True,
    qk_norm=True,
    tied_embeddings=False,
)
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7, "seed": 2**64 - 1, "choice": 3, "noise": 2},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.01},
    {"top_p": 0.8, "logit_bias": {5: 2.5}},
    {
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.3,
        "presence_penalty": 0.2,
        "seen": {i: i % 3 for i in range(99)},
    },
]


def weights(arch=ARCH):
    recorder = Recorder(arch.cache_groups)
    forward(recorder, arch)
    return {
        name: noise(name, outputs.total, weight.inputs.total, scale=0.125)
        if weight.inputs
        else noise(name, outputs.total)
        for weight in recorder.weights()
        for name, outputs in weight.parts
    }


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_bits_move_only_with_the_numerics_version(isa):
    kv = stale_cache(300, 30, ARCH.layers, ARCH.kv_heads, ARCH.head_dim)
    model = compile_function(lambda ops: forward(ops, ARCH), weights(), kv, on=backend(isa))
    logits = model.forward([Span([i * i % ARCH.vocab_size for i in range(300)], 0, [range(10)], 300)])
    draws = [draw(row, position=row + 1, **SETTINGS[row % len(SETTINGS)]) for row in range(300)]
    tokens = logits.sample(draws)

    digest = hashlib.sha256(logits.values.tobytes() + kv.tobytes() + repr(tokens).encode())
    for d, token in zip(draws, logits.score(range(300), tokens, [3] * 300), strict=True):
        digest.update(logits.distribution(d).tobytes() + token.SerializeToString())
    assert digest.hexdigest()[:16] == DIGESTS.get(NativeBackend.numerics)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_so_do_the_bits_of_fp8(isa, tmp_path):
    """One matrix comes in blocks, and the others are converted."""
    down = "model.layers.0.mlp.down_proj.weight"
    stored = {
        down: narrow(noise("bits", ARCH.hidden_size, 300, scale=100)),
        f"{down}_scale_inv": np.float32([[0.0011, 0.0007, 0.0013]]),
        "model.layers.1.self_attn.k_scale": np.float32([0.03]),
        "model.layers.1.self_attn.v_scale": np.float32([0.02]),
    }
    arch = replace(ARCH, intermediate_size=300, quantization="fp8 at load")
    save_weights(weights(arch) | stored, tmp_path)
    kv = stale_cache(60, 30, arch.layers, arch.kv_heads, arch.head_dim, fp8=True)
    model = backend(isa).load(tmp_path, arch, [kv], 60, lambda _: None)
    logits = model.forward([Span([i * i % arch.vocab_size for i in range(60)], 0, [range(2)], 60)]).values
    assert np.isfinite(logits).all()
    assert hashlib.sha256(logits.tobytes() + kv.tobytes()).hexdigest()[:16] == FP8_DIGESTS.get(NativeBackend.numerics)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_and_those_of_integers(isa, tmp_path):
    """The layers get 4 bits, and the embeddings and the output layer 8."""
    arch = replace(ARCH, quantization="int4 at load")
    save_weights(weights(), tmp_path)
    kv = stale_cache(60, 30, arch.layers, arch.kv_heads, arch.head_dim)
    model = backend(isa).load(tmp_path, arch, [kv], 60, lambda _: None)
    logits = model.forward([Span([i * i % arch.vocab_size for i in range(60)], 0, [range(2)], 60)]).values
    assert np.isfinite(logits).all()
    assert hashlib.sha256(logits.tobytes()).hexdigest()[:16] == INTEGER_DIGESTS.get(NativeBackend.numerics)


@pytest.mark.parametrize("run", [packing._RUN, 1], ids=["whole", "a panel at a time"])
def test_packed_bytes_move_only_with_the_packing_version(tmp_path, monkeypatch, run):
    """Or a file that an older build packed would pass for this one's."""
    monkeypatch.setattr(packing, "_RUN", run)
    save_weights(weights(), tmp_path)
    digests = []
    for checkpoint in (Checkpoint(tmp_path, each) for each in ("", "fp8 at load", "int4 at load")):
        forward(recorder := Recorder(ARCH.cache_groups, checkpoint), ARCH)
        packed = b"".join(array.tobytes() for weight in recorder.weights() for array in weight.pack(checkpoint))
        digests.append(hashlib.sha256(packed).hexdigest()[:16])
    assert digests == PACKINGS.get(packing.VERSION)
