"""`quantization: int8` and `int4`, on tiny models."""

import numpy as np
import pytest
import torch

from kvbaton.config import WorkerConfig
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import forward, load_architecture
from kvbaton_engine.weights.bf16 import BF16
from kvbaton_engine.weights.registry import format_of, held_bytes, read_fp32
from kvbaton_engine.worker.plan import plan_worker
from support.block_heads import dflash, make_block_head
from support.families import write_example
from support.fp8 import make_fp8_checkpoint
from support.heads import eagle3, make_head
from support.native import load_model
from support.torch_ops import TorchOps

TOKENS = np.random.default_rng(0).integers(1003, size=40).tolist()


@pytest.mark.parametrize(("quantize", "share"), [("int8", 0.65), ("int4", 0.55)])
@pytest.mark.parametrize("tied", [False, True])
def test_logits_are_those_of_the_converted_values_and_no_bf16_copy_is_kept(
    small, tmp_path, monkeypatch, quantize, share, tied
):
    monkeypatch.setenv("KVBATON_CACHE", str(tmp_path))
    folder = small("qwen3", hidden_size=144, intermediate_size=264, tie_word_embeddings=tied)
    arch = load_architecture(folder, quantize)
    checkpoint = open_checkpoint(folder, arch)
    values = {name: torch.from_numpy(read_fp32(checkpoint, name)) for name in checkpoint.sources}
    expected = forward(TorchOps(values, TOKENS, len(TOKENS), arch.kv_heads, arch.head_dim), arch)["logits"].numpy()
    logits = load_model(folder, quantize=quantize)[0].forward([Span(TOKENS, 0, [range(2)], len(TOKENS))]).values
    assert np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)
    [packed] = tmp_path.glob("*.weights")
    assert packed.stat().st_size == pytest.approx(held_bytes(checkpoint), rel=0.1)
    assert packed.stat().st_size < share * held_bytes(open_checkpoint(folder, load_architecture(folder)))


def test_experts_get_four_bits_the_output_layer_eight_and_routers_stay_as_they_are(tmp_path):
    folder = write_example(tmp_path, "qwen3_moe")
    checkpoint = open_checkpoint(folder, load_architecture(folder, "int4"))
    assert format_of(checkpoint, "model.layers.0.mlp.experts.1.down_proj.weight").bits == 4
    assert format_of(checkpoint, "lm_head.weight").bits == 8
    assert format_of(checkpoint, "model.layers.0.mlp.router.weight") == BF16


def test_the_last_mlps_of_a_deep_model_get_eight_bits(small):
    folder = small("qwen3", num_hidden_layers=24)
    checkpoint = open_checkpoint(folder, load_architecture(folder, "int4"))
    wide = {name for name in checkpoint.sources if "_proj." in name and format_of(checkpoint, name).bits == 8}
    assert wide == {f"model.layers.{n}.mlp.{part}_proj.weight" for n in (22, 23) for part in ("gate", "up", "down")}


@pytest.mark.parametrize("kind", ["model", "eagle3", "dflash"])
def test_a_drafter_is_converted_with_its_target(tiny, tmp_path, kind):
    drafter = {
        "model": lambda: {"speculative_config": {"decoding_type": "DraftTarget", "speculative_model": str(tiny)}},
        "eagle3": lambda: eagle3(make_head(tmp_path)),
        "dflash": lambda: dflash(make_block_head(tmp_path, tiny, "z-lab")),
    }[kind]()
    bf16, fp8, int8 = (
        plan_worker(tiny, WorkerConfig(quantization=each, **drafter)).drafter.weight_bytes
        for each in (None, "fp8", "int8")
    )
    assert int8 < 0.6 * bf16 and fp8 == bf16


def test_a_checkpoint_that_is_quantised_another_way_is_refused(tiny, tmp_path):
    with pytest.raises(SetupError, match=r"quantization is int4, but the weights in .* are already fp8"):
        load_architecture(make_fp8_checkpoint(tiny, tmp_path), "int4")
