"""Whole passes of tiny models: their values, and that nothing but a sequence's tokens decides its bits."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import Queue
from threading import Barrier, Lock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kvbaton.model.sharding import shards
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.registry import forward, load_architecture
from support import native
from support.checkpoints import make_checkpoint
from support.cuda import FP8, ON_GPU, backend, load_model, stale_cache
from support.flashinfer_contract import stand_in
from support.fp8 import make_fp8_checkpoint
from support.heads import make_head
from support.native import assert_same_bits, noise
from support.torch_ops import TorchOps

VOCAB = 203
A, B = (np.random.default_rng(seed).integers(VOCAB, size=size).tolist() for seed, size in enumerate([21, 6]))
WIDE = {"hidden_size": 144, "num_hidden_layers": 1}  # more than one block of FP8 scales


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return cache(
        lambda family, **shape: make_checkpoint(tmp_path_factory.mktemp("m"), family, vocab_size=VOCAB, **shape)
    )


@pytest.fixture(scope="module")
def qwen3(small):
    """The folder, and A's logits and last layer's input from one plain pass."""
    model, _ = load_model(small("qwen3"), capture=[1])
    return small("qwen3"), model.forward([Span(A, 0, [[0]], len(A))]).values, model.result("hidden.1")


def assert_close(actual, expected):
    """As near as two orders of summation come, where each layer rounds to bf16. Logits are about 2 in size."""
    assert np.abs(actual - expected).mean() < 0.02


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_pass_matches_the_oracle(small, family):
    folder = small(family)
    arch = load_architecture(folder)
    ops = TorchOps(load_file(folder / "model.safetensors"), A, 4, arch.kv_heads, arch.head_dim)
    model, _ = load_model(folder, capture=[0, 2])
    actual = {"logits": model.forward([Span(A, 0, [[3]], 4)]).values}
    for name, expected in forward(ops, arch, [0, 2]).items():
        assert_close(actual[name] if name in actual else model.result(name), expected.numpy())


@pytest.mark.parametrize("kind", ["qwen", "compressed tensor", "at load"])
def test_fp8_weights_and_kv_give_what_the_native_backend_does(small, tmp_path, kind):
    folder, quantize = small("qwen3", **WIDE), kind == "at load"
    folder = folder if quantize else make_fp8_checkpoint(folder, tmp_path, kind, kv_scales=True)
    arch, spans = load_architecture(folder, quantize), [Span(B, 0, [[0]], len(B))]
    kv = np.zeros((1, arch.layers, 2, arch.kv_heads, 32, arch.head_dim), np.uint8)
    expected = native.backend().load(folder, arch, [kv], 32, lambda _: None).forward(spans).values
    model, (ours,) = load_model(folder, dtype=FP8, quantize=quantize)
    assert_close(model.forward(spans).values, expected)
    assert (ours.view(torch.uint8)[0, ..., : len(B), :].cpu().numpy() == kv[0, ..., : len(B), :]).mean() > 0.99


@pytest.mark.parametrize("graphs", [(), (2, 8)])
def test_chunks_mates_blocks_and_graphs_change_no_bit(qwen3, graphs):
    folder, logits, hidden = qwen3
    model, (kv,) = load_model(folder, 5, 50, on=backend(graphs), capture=[1])
    blocks, mate = [7, 1, 4, 2, 9], Span(B[:2], 0, [[5]], 1)
    for start, end, wanted, mates in [(0, 9, 0, 0), (9, 10, 1, 0), (10, 14, 3, 1), (14, 15, 1, 1), (15, 21, 6, 0)]:
        values = model.forward([mate] * mates + [Span(A[start:end], start, [blocks], wanted)]).values
        assert_same_bits(values[mates:], logits[end - wanted : end])
        assert_same_bits(model.result("hidden.1")[2 * mates :], hidden[start:end])
    assert kv[[0, 3, 6, 8]].isnan().all()  # neither padding nor start-up has written anything
    assert model.forward([]).sample([]) == []


@pytest.mark.skipif(ON_GPU, reason="there the graphs themselves are tested")
def test_what_a_graph_would_freeze_is_the_same_for_any_pass_of_its_size(qwen3, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    model, _ = load_model(qwen3[0], 5, 50, on=backend((8,)))
    launches, kept = [], []

    def note(function, *arguments, grid, **options):
        kept.append(arguments)  # so that no new tensor takes an old one's address
        launches[-1].append((function.__name__, grid, options, arguments))

    monkeypatch.setattr(InterpretedFunction, "run", note)
    for spans in ([Span(A[:8], 30, [range(10)], 0)], [Span([1], 0, [[2]], 1), Span([2, 3], 4, [[1, 3]], 2)]):
        launches.append([])
        model.run(spans)
    assert len(launches[0]) > 15
    for (*launch, first), (*again, second) in zip(*launches, strict=True):
        assert launch == again
        for a, b in zip(first, second, strict=True):
            if not torch.is_tensor(a):
                assert a == b
            elif a.dtype == torch.int32:  # these tell of the spans, and the others are made inside the pass
                assert (a.data_ptr(), a.shape) == (b.data_ptr(), b.shape)


@pytest.mark.parametrize(
    ("span", "complaint"),
    [
        (Span([VOCAB], 0, [[0]], 1), f"token id {VOCAB}"),
        (Span([-1], 0, [[0]], 1), "token id -1"),
        (Span([1], 0, [[16]], 1), "block 16"),
        (Span([1], 32, [[0]], 1), "outside its blocks"),
        (Span([1], 0, [[0]], 2), "more rows"),
        (Span([1] * 321, 0, [range(16)], 1), "does not fit"),
    ],
)
def test_a_bad_span_is_refused_before_the_gpu_sees_it(refusing, span, complaint):
    with pytest.raises(ValueError, match=complaint):
        refusing.forward([span])


@pytest.fixture(scope="module")
def refusing(qwen3):
    return load_model(qwen3[0])[0]


class ThreadLinks:
    """Ranks as threads. The interpreter runs one kernel at a time, so a rank gives up its turn only to wait."""

    def __init__(self, shard, turn, meetings, parts, queues):
        self.shard, self.turn, self.meeting, self.parts, self.queues = shard, turn, meetings[shard.stage], parts, queues

    def waiting(self, wait):
        self.turn.release()
        try:
            return wait(timeout=120)
        finally:
            self.turn.acquire()

    def gather(self, x, out):
        self.parts[self.shard.rank] = x
        self.waiting(self.meeting.wait)
        first = self.shard.rank - self.shard.tensor_rank
        out.copy_(torch.cat([self.parts[first + rank] for rank in range(self.shard.tensor_size)], 1))
        self.waiting(self.meeting.wait)

    def send(self, x):
        self.queues[self.shard.rank - self.shard.tensor_size].put(x)

    def receive(self, out):
        out.copy_(self.waiting(self.queues[self.shard.rank].get))


@pytest.mark.parametrize(("tensor_size", "stages"), [(4, 1), (2, 2)])
def test_no_split_changes_a_bit(qwen3, tensor_size, stages):
    folder, logits, hidden = qwen3
    arch = load_architecture(folder)
    split = shards(arch, tensor_size, stages)
    shared = Lock(), [Barrier(tensor_size) for _ in range(stages)], {}, [Queue() for _ in split]

    def rank(shard):
        with shared[0]:
            kv = stale_cache(32, 32, len(shard.layers(arch)), len(shard.kv_heads(arch)), arch.head_dim)
            model = backend().load(folder, arch, [kv], 32, lambda _: None, [1], ThreadLinks(shard, *shared))
            model.run([Span(A[:5], 0, [[0]], 0)])
            spans = [Span(A[5:7], 5, [[0]], 2)]
            return model.run(spans) if shard.rank else (model.forward(spans).values, model.result("hidden.1"))

    with ThreadPoolExecutor(len(split)) as threads:
        (ours, states), *_ = threads.map(rank, split)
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
        return logits.values, states

    ours = drafted(backend((8,)).load_head(head, stale_cache(64, kv_heads=2), 16))
    theirs = drafted(native.backend().load_head(head, native.stale_cache(64, kv_heads=2), 16))
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.shape == expected.shape
        assert_close(actual, expected)


@pytest.mark.skipif(ON_GPU, reason="there FlashInfer itself runs")
class TestChoiceOfAttention:
    @pytest.fixture
    def load(self, small, monkeypatch):
        def load(module, attention="auto", graphs=()):
            monkeypatch.setitem(sys.modules, "flashinfer", module)
            chosen = backend(graphs, attention)
            return chosen, load_model(small("llama", head_dim=64, num_hidden_layers=1), 4, on=chosen)[0]

        return load

    def test_flashinfer_serves_if_it_proves_exact_and_is_in_the_fingerprint(self, load):
        (chosen, model), (plain, reference) = load(stand_in(), graphs=(4,)), load(None, "triton")
        assert chosen.name.endswith("flashinfer stand-in attention")
        assert plain.name.endswith("triton attention")
        for spans in (
            [Span(B, 0, [[4, 2]], 6), Span(A[:4], 0, [[1]], 1)],
            [Span([7], 4, [[1, 0]], 1), Span([8], 6, [[4, 2]], 1)],
        ):
            assert_close(model.forward(spans).values, reference.forward(spans).values)

    @pytest.mark.parametrize(
        ("module", "reason"),
        [
            (None, "it is not installed"),
            (stand_in(lambda out, rows: out * (1 + 2**-12 * (rows == 1))), "have other bits than in one prefill"),
            (stand_in(lambda out, rows: out * (1 + 2**-12 * (out.shape[1] == 1))), "depend on the block size or"),
            (stand_in(lambda out, rows: -out), "its results are off by"),
            (stand_in(lambda out, rows: 1 / 0), "it failed to run (ZeroDivisionError"),
        ],
    )
    def test_triton_serves_in_its_place_with_the_reason_logged(self, load, caplog, module, reason):
        with caplog.at_level(logging.WARNING):
            chosen, _ = load(module)
        assert reason in caplog.text
        assert chosen.name.endswith("triton attention")

    def test_asking_for_flashinfer_never_gives_triton(self, load):
        with pytest.raises(SetupError, match="KVBATON_ATTENTION is flashinfer, but it is not installed"):
            load(None, "flashinfer")
