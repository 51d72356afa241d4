"""Whole passes of tiny models: their values, and that nothing but a sequence's tokens decides its bits."""

import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.model.architecture import Sliding
from kvbaton.model.sharding import shards
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.head_files import ABSENT
from kvbaton_engine.models.registry import forward, load_architecture
from kvbaton_engine.speculative.eagle3 import Eagle3Model
from support import native
from support.checkpoints import make_checkpoint
from support.cuda import FP8, ON_GPU, backend, load_model, noted_launches, on_ranks, stale_cache
from support.cuda_ops import CudaOracle
from support.fp8 import make_fp8_checkpoint
from support.heads import make_head
from support.native import assert_same_bits, noise
from support.torch_ops import TorchOps

VOCAB = 203
A, B = (np.random.default_rng(seed).integers(VOCAB, size=size).tolist() for seed, size in enumerate([21, 6]))
WIDE = {"hidden_size": 144, "num_hidden_layers": 1}  # more than one block of FP8 scales
ONE_LAYER = {"head_dim": 64, "num_hidden_layers": 1}
SLIDING = Sliding((0,), window=4)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return cache(
        lambda family, **shape: make_checkpoint(tmp_path_factory.mktemp("m"), family, vocab_size=VOCAB, **shape)
    )


@pytest.fixture(scope="module")
def hybrid(small):
    """Loads a Qwen3 whose first layer has a window, so that it has two cache groups."""
    return partial(load_model, small("qwen3"), sliding=SLIDING)


@pytest.fixture(scope="module")
def plain(hybrid):
    """Its logits for A, and its last layer's input, from one pass."""
    model, _ = hybrid(capture=[1])
    return model.forward([Span(A, 0, [[0], [0]], len(A))]).values, model.result("hidden.1")


def assert_close(actual, expected, slack=1):
    """As near as two orders of summation come, where each layer rounds to bf16.

    Every value is held to the size of its own row, so one wrong value or one wrong row cannot hide in a mean.
    """
    assert actual.shape == expected.shape
    present = expected != np.float32(ABSENT)
    np.testing.assert_array_equal(actual[~present], expected[~present])
    errors, sizes = np.abs(actual - expected), np.sqrt(np.square(expected * present).mean(1, where=present))
    np.testing.assert_array_less(errors.max(1), slack * 0.06 * sizes)
    np.testing.assert_array_less(errors.mean(1, where=present), slack * 0.015 * sizes)
    assert errors.mean(where=present) < slack * 0.02


@pytest.mark.parametrize(("family", "sliding"), [("llama", None), ("qwen2", None), ("qwen3", SLIDING)])
def test_a_pass_matches_the_oracle(small, family, sliding):
    folder, windows = small(family), {0: sliding.window} if sliding else {}
    arch = load_architecture(folder)
    ops = TorchOps(load_file(folder / "model.safetensors"), A, 4, arch.kv_heads, arch.head_dim, windows=windows)
    model, kv = load_model(folder, sliding=sliding, capture=[0, 2])
    actual = {"logits": model.forward([Span(A, 0, [[3]] * len(kv), 4)]).values}
    for name, expected in forward(ops, arch, [0, 2]).items():
        assert_close(actual[name] if name in actual else model.result(name), expected.numpy())
    assert model.expert_load().shape == (0, 0)


@pytest.mark.parametrize("kind", ["qwen", "compressed tensor", "at load"])
def test_fp8_weights_give_what_the_native_backend_does_but_for_the_rounding_of_activations(small, tmp_path, kind):
    folder, quantize = small("qwen3", **WIDE), "fp8" if kind == "at load" else None
    folder = folder if quantize else make_fp8_checkpoint(folder, tmp_path, kind)
    spans = [Span(B, 0, [[0]], len(B))]
    actual = load_model(folder, quantize=quantize)[0].forward(spans).values
    assert_close(actual, native.load_model(folder, quantize=quantize)[0].forward(spans).values, slack=8)
    if not quantize and not ON_GPU:  # whose coarser sums of FP8 move the next roundings
        arch = load_architecture(folder)
        ops = CudaOracle(load_file(folder / "model.safetensors"), B, len(B), groups=arch.cache_groups)
        # Only the first token attends exactly. In the others, FP8 magnifies any rounding of attention's weights.
        assert_close(actual[:1], forward(ops, arch)["logits"].numpy()[:1])


def test_fp8_kv_under_a_checkpoints_scales_is_what_the_native_backend_stores(small, tmp_path):
    folder, spans = shutil.copytree(small("qwen3", **WIDE), tmp_path / "model"), [Span(B, 0, [[0]], len(B))]
    scales = {f"model.layers.0.self_attn.{kind}_scale": torch.tensor(s) for kind, s in (("k", 0.03), ("v", 0.2))}
    save_file(load_file(small("qwen3", **WIDE) / "model.safetensors") | scales, folder / "model.safetensors")
    (model, (ours,)), (other, kv) = load_model(folder, dtype=FP8), native.load_model(folder, fp8_kv=True)
    assert_close(model.forward(spans).values, other.forward(spans).values)
    assert (ours.view(torch.uint8)[0, ..., : len(B), :].cpu().numpy() == kv[0, ..., : len(B), :]).mean() > 0.99


@pytest.mark.parametrize("graphs", [(), (2, 8)])
def test_chunks_mates_blocks_and_graphs_change_no_bit(hybrid, plain, graphs):
    (logits, hidden), (model, (full, sliding)) = plain, hybrid(5, 50, on=backend(graphs), capture=[1])
    mate = Span(B[:2], 0, [[5], [0]], 1)
    for start, end, wanted, mates in [(0, 9, 0, 0), (9, 10, 1, 0), (10, 14, 3, 1), (14, 15, 1, 1), (15, 21, 6, 0)]:
        freed = max(0, start - SLIDING.window + 1) // 5
        tables = [[7, 1, 4, 2, 9], [-1] * freed + [3, 8, 6, 3, 8][freed:]]  # the window's blocks are used again
        values = model.forward([mate] * mates + [Span(A[start:end], start, tables, wanted)]).values
        assert_same_bits(values[mates:], logits[end - wanted : end])
        assert_same_bits(model.result("hidden.1")[2 * mates :], hidden[start:end])
    # Neither padding nor start-up has written anything.
    assert full[[0, 3, 6, 8]].isnan().all()
    assert sliding[[1, 2, 4, 5, 7, 9]].isnan().all()
    assert model.forward([]).sample([]) == []


@pytest.mark.skipif(ON_GPU, reason="there the graphs themselves are tested")
def test_what_a_graph_would_freeze_is_the_same_for_any_pass_of_its_size(hybrid):
    with noted_launches(run=False):
        model, _ = hybrid(5, 50, on=backend((8,)))
    with noted_launches(run=False) as launches:
        model.run([Span(A[:8], 30, [range(10)] * 2, 0)])
    with noted_launches(run=False) as others:
        model.run([Span([1], 0, [[2], [4]], 1), Span([2, 3], 4, [[1, 3], [0, 2]], 2)])
    assert len(launches) > 15
    assert [launch.frozen for launch in launches] == [launch.frozen for launch in others]
    for launch, other in zip(launches, others, strict=True):
        for a, b in zip(launch.tensors, other.tensors, strict=True):
            if a.dtype == torch.int32:  # these tell of the spans, and the others are made inside the pass
                assert a.data_ptr() == b.data_ptr()


@pytest.mark.parametrize(
    ("span", "complaint"),
    [
        (Span([VOCAB], 0, [[0]], 1), f"token id {VOCAB}"),
        (Span([-1], 0, [[0]], 1), "token id -1"),
        (Span([1], 0, [[16]], 1), "block 16"),
        (Span([1], 32, [[-1, 0]], 1), "block -1"),
        (Span([1], 0, [[0], [0]], 1), "a block table for each of 1 cache groups"),
        (Span([1], -1, [[0]], 1), "before position 0"),
        (Span([1], 32, [[0]], 1), "outside its blocks"),
        (Span([1], 0, [[0]], 2), "more rows"),
        (Span([1] * 321, 0, [range(16)], 1), "does not fit"),
    ],
)
def test_a_bad_span_is_refused_before_the_gpu_sees_it(refusing, span, complaint):
    with pytest.raises(ValueError, match=complaint):
        refusing.forward([span])


@pytest.fixture(scope="module")
def refusing(small):
    return load_model(small("llama", **ONE_LAYER))[0]


@pytest.mark.parametrize(("tensor_size", "stages"), [(4, 1), (2, 2)])
def test_no_split_changes_a_bit(small, hybrid, plain, tensor_size, stages):
    """With two stages, each has no layer of one of the cache groups."""
    logits, hidden = plain

    def rank(links):
        model, _ = hybrid(capture=[1], links=links)
        model.run([Span(A[:5], 0, [[0], [0]], 0)])
        spans = [Span(A[5:7], 5, [[0], [0]], 2)]
        return model.run(spans) if links.shard.rank else (model.forward(spans).values, model.result("hidden.1"))

    (ours, states), *_ = on_ranks(shards(load_architecture(small("qwen3")), tensor_size, stages), rank)
    assert_same_bits(ours, logits[5:7])
    assert_same_bits(states, hidden[5:7])


@pytest.mark.parametrize(
    "settings", [{"norm_before_residual": True, "norm_before_fc": True}, {"fc_norm": True, "norm_output": True}]
)
def test_an_eagle3_head_gives_what_the_native_backend_does(small, tmp_path, settings):
    head = Head.load(make_head(tmp_path, draft_vocab_size=50, layer={"vocab_size": VOCAB}, **settings), small("llama"))
    spans, hidden = [Span(B, 0, [[0]], 1), Span(A[:1], 0, [[1]], 1)], noise("hidden", 7, 128)

    def drafted(model):
        logits, states = model.forward(spans, model.fuse(spans, hidden))
        return logits.values, torch.as_tensor(states).cpu().numpy()

    ours = drafted(Eagle3Model(backend((8,)), head, [stale_cache(64, kv_heads=2)], 16))
    theirs = drafted(Eagle3Model(native.backend(), head, [native.stale_cache(64, kv_heads=2)], 16))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected)
