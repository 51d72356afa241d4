"""The checks that a GPU makes at start: they pass sound kernels, and find each kind of fault that is planted here."""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import CacheGroup, Sliding
from kvbaton.model.sharding import WHOLE, shards
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends import cuda
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.check import Check
from kvbaton_engine.backends.cuda import attention
from kvbaton_engine.backends.cuda.attention import AttentionSpec, TritonAttention
from kvbaton_engine.backends.cuda.checks import Verdict, examine, reference, rig, tuner
from kvbaton_engine.backends.cuda.checks.attention import AttentionTrial
from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.flashinfer_attention import FlashInferAttention
from kvbaton_engine.backends.cuda.kernels import matmul, rows
from kvbaton_engine.backends.cuda.kernels.matrix import PLAIN_TILE
from kvbaton_engine.backends.cuda.launcher import Choices
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.checkpoint import Checkpoint
from support.checkpoints import make_checkpoint
from support.cuda import DEVICE, ON_GPU, backend, load_model, noted_launches, stale_region
from support.cuda_ops import weights_of
from support.flashinfer_contract import install_stand_in
from support.fp8 import quantized
from support.native import noise, save_weights
from support.published import KINDS, publish

CHIP, GROUP = Chip.of(torch.device(DEVICE)), CacheGroup((0,), None, 1, 16)
SPANS = [Span([5, 6, 7, 8, 9], 0, [[4, 2]], 5), Span([3], 0, [[1]], 1)]
in_the_interpreter = pytest.mark.skipif(ON_GPU, reason="it stands in for parts that a GPU really has")


def projection(ops):
    return {"y": ops.linear(ops.rms_norm(ops.input("x", 48), "n", 1e-5), {"a": 48})}


@pytest.fixture
def subject(tmp_path):
    save_weights(weights_of(a_weight=(48, 48), n_weight=(48,)), tmp_path)
    weights = Weights(Checkpoint(tmp_path), torch.device(DEVICE))
    return rig.Subject(projection, weights, [(GROUP, stale_region(GROUP, 1))], WHOLE, 32, CHIP, graphs=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With heads that FlashInfer has."""
    shape = {"vocab_size": 64, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return cache(lambda layers=1: make_checkpoint(tmp_path_factory.mktemp("m"), num_hidden_layers=layers, **shape))


def spoil(monkeypatch, module, name, change):
    """`change` is given the kernel's result and its arguments."""
    kernel = getattr(module, name)

    def spoilt(*arguments):
        return change(kernel(*arguments), *arguments)

    spoilt.__name__ = name
    monkeypatch.setattr(cuda.ops if name == "matmul" else module, name, spoilt)
    monkeypatch.setitem(reference._REFERENCES, spoilt, reference._REFERENCES[kernel])


def failed(verdict):
    return [(check.name, check.required) for check in verdict.checks if not check.passed]


def used_tiles(verdict):
    return {tile.rows for by_size in verdict.choices.tiles.values() for tile in by_size.values()}


def test_a_middle_stage_of_a_split_model_passes_by_itself(llama):
    arch, config, told = load_architecture(llama(3)), WorkerConfig(max_num_tokens=16), []
    found = cuda.check_model(llama(3), arch, config, shard=shards(arch, 2, 3)[3], device=DEVICE, report=told.append)
    assert told == found
    assert [check for check in found if not check.passed and "FlashInfer" not in check.name] == []
    assert {check.name.split()[0] for check in found} >= {"matmul", "rms_norm", "store_kv", "full", "every", "the"}


def test_a_kernel_that_is_wrong_in_one_value_is_refused(subject, monkeypatch):
    spoil(monkeypatch, rows, "rms_norm", lambda out, *_: out + (torch.arange(out.numel()) == 7000).view_as(out).to(out))
    assert failed(examine(subject)) == [("rms_norm is near its reference", True)]


@in_the_interpreter
def test_the_fastest_tile_serves_unless_it_gives_other_bits_at_any_size(subject, monkeypatch):
    monkeypatch.setattr(tuner, "duration", lambda launch, device: launch.args[0].rows)
    assert used_tiles(verdict := examine(subject)) == {16}
    assert failed(verdict) == []

    spoil(monkeypatch, matmul, "matmul", lambda out, tile, x, *_: out * (1 + 2**-23 * (tile.rows == 16 < len(x))))
    assert used_tiles(verdict := examine(subject)) == {32}
    assert failed(verdict) == [("every tile of a product gives the same bits", False)]


@in_the_interpreter
def test_the_plain_kernels_serve_if_the_fastest_differ_in_a_whole_pass(subject, monkeypatch):
    monkeypatch.setattr(tuner, "duration", lambda launch, device: launch.args[0].rows)
    spoil(
        monkeypatch,
        matmul,
        "matmul",
        lambda out, tile, x, *_: out * (1 + 2**-23 * (tile != PLAIN_TILE and len(x) == 1)),
    )
    verdict = examine(subject)
    assert (verdict.failures, verdict.choices) == ([], Choices(plain_attention=True))
    assert "tokens 37 to 37, in a pass of 1 tokens, differ" in verdict.checks[-2].detail


def test_a_kernel_whose_bits_follow_the_batch_is_refused(subject, monkeypatch):
    spoil(monkeypatch, matmul, "matmul", lambda out, tile, x, *_: out * (1 + 2**-23 * (len(x) == 16)))
    (failure,) = examine(subject).failures
    assert "in a graph" in failure.detail


def test_attention_falls_back_to_one_tile_if_its_segments_differ_side_by_side(subject, monkeypatch):
    def attend(queries, layer, tables, work, shape, scale, window, out):
        sound(queries, layer, tables, work, shape, scale * (1 + 2**-7 * bool(work.folding_programs)), window, out)

    sound = attention.attend
    monkeypatch.setattr(attention, "attend", attend)
    verdict = examine(replace(subject, function=lambda ops: {"y": ops.attend(ops.input("x", 48), 0, 0.3)}))
    assert failed(verdict) == [("full attention with 1 heads of 16, by segments in parallel", False)]
    assert verdict.choices.plain_attention


def test_the_trial_finds_a_window_that_is_one_too_short():
    def make(batch, spec):
        batch.groups[0].window -= 1
        return TritonAttention(batch, spec, CHIP)

    trial = AttentionTrial(replace(GROUP, window=100), stale_region(GROUP, 1), AttentionSpec(0, 1, 1.0))
    assert "its results are off by" in trial.fault(make, like=make)


def test_a_difference_in_fp32_s_last_bits_shows_only_when_every_token_is_decoded():
    group = replace(GROUP, head_dim=64)
    trial = AttentionTrial(group, stale_region(group, 1), AttentionSpec(0, 2, 1.0))
    exact = trial._expected(((0, len(trial._queries)),)).flatten(1, 2)

    def make(batch, spec):
        def run(queries, layer):
            rows = [exact[s.start :][: len(s.tokens)] * (1 + 2**-22 * (len(s.tokens) == 1)) for s in batch.spans]
            return torch.cat(rows)[:, : spec.heads].bfloat16()

        return Mock(run=run)

    assert trial.decodes_every_token == ON_GPU
    assert ON_GPU or not trial.fault(make, like=make)
    trial.decodes_every_token = True
    assert "have other bits than in one prefill" in trial.fault(make, like=make)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("Tried to allocate 2 GiB")


def test_a_lack_of_memory_is_blamed_on_no_kernel_and_what_was_found_before_it_has_been_told(subject, monkeypatch):
    with pytest.raises(torch.OutOfMemoryError):
        AttentionTrial(GROUP, stale_region(GROUP, 1), AttentionSpec(0, 1, 1.0)).fault(out_of_memory, out_of_memory)
    spoil(monkeypatch, matmul, "matmul", lambda out, tile, *_: out if tile == PLAIN_TILE else out_of_memory())
    told = []
    with pytest.raises(torch.OutOfMemoryError):
        examine(subject, report=told.append)
    assert [check.name.split()[0] for check in told] == ["rms_norm", "matmul"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), "ran out of memory.*free_gpu_memory_fraction.*2 GiB"),
        (PermissionError(13, "Permission denied", "/.triton"), "could not be checked.*/.triton"),
    ],
)
def test_a_start_that_cannot_make_its_checks_names_the_cause(llama, monkeypatch, error, message):
    monkeypatch.setattr(cuda, "examine", Mock(side_effect=error))
    with pytest.raises(SetupError, match=message):
        load_model(llama(), on=backend(checks=True))


@in_the_interpreter
class TestAtStart:
    PASSED = Verdict([Check("a", True), Check("b", False, "slow", required=False)], Choices({"c": {16: PLAIN_TILE}}))

    @pytest.fixture
    def start(self, llama, monkeypatch, tmp_path):
        """Gives how often a worker with these settings has examined its GPU, which then finds `verdict`."""
        monkeypatch.setenv("KVBATON_CACHE", str(tmp_path))

        def start(verdict=self.PASSED, **settings):
            calls = []
            monkeypatch.setattr(cuda, "examine", lambda *_: calls.append(1) or verdict)
            with noted_launches(run=False):
                model, _ = load_model(llama(), on=backend(checks=True), **settings)
            assert model._ops._launcher.choices == verdict.choices
            return len(calls)

        return start

    def test_the_verdict_is_kept_for_that_device_build_and_shape(self, start, monkeypatch, caplog):
        with caplog.at_level(logging.WARNING):
            assert [start(), start(), start(tokens_per_block=16)] == [1, 0, 1]
        assert caplog.text.count("using slower kernels, since this check failed: b: slow") == 3
        monkeypatch.setattr(Chip, "compilers", "another ptxas")
        assert [start(), start()] == [1, 0]
        monkeypatch.setattr(cuda.CudaBackend, "gpu", lambda self, rank: "another GPU")
        assert start() == 1

    def test_rehearsing_the_largest_pass_takes_few_rows_of_logits(self, subject):
        shapes = []

        def function(ops):
            shapes.append((len(x := ops.input("x", 48)), len(ops.select(x))))
            return {}

        backend(checks=True).compile(function, subject.weights, subject.caches, 4096)
        assert max(shapes) == (2048, 256)

    def test_a_damaged_verdict_is_not_trusted(self, start, tmp_path):
        start()
        (entry,) = Path(tmp_path).glob("*.checks")
        entry.write_bytes(entry.read_bytes().replace(b'"rows": 64', b'"rows": 16'))
        assert start() == 1

    def test_a_failure_ends_the_start_and_is_not_kept(self, start):
        with pytest.raises(SetupError, match=r"failed its checks.* matmul: off by 9%"):
            start(Verdict([Check("matmul", False, "off by 9%")], Choices()))
        assert start() == 1


def test_the_fingerprint_names_the_compilers():
    assert f"{CHIP.compilers}, triton attention" in backend().name
    assert CHIP.compilers.count(".") >= 3


@in_the_interpreter
class TestFlashInfer:
    def test_it_serves_full_attention_with_no_graphs_and_is_in_the_fingerprint(self, llama, monkeypatch):
        calls, chosen = install_stand_in(monkeypatch), backend((8,), "flashinfer")
        spans = [replace(span, blocks=span.blocks * 2) for span in SPANS]
        ours, theirs = (load_model(llama(2), 4, on=on, sliding=Sliding((0,), 4))[0] for on in (backend(), chosen))
        calls.clear()
        assert theirs.forward(spans).values == pytest.approx(ours.forward(spans).values, abs=0.05)
        assert [name for name, _, _ in calls] == ["plan", "run"]
        assert chosen.name.endswith("flashinfer stand-in (cutlass-dsl stand-in) attention")
        assert chosen.summary.endswith("no graphs")

    @pytest.mark.parametrize(
        ("spoilt", "reason"),
        [
            (lambda out, rows: out * (1 + 2**-10 * (rows == 1)), "have other bits than in one prefill"),
            (lambda out, rows: out * (1 + 2**-12 * (out.shape[1] == 1)), "depend on the block size or"),
            (lambda out, rows: -out, "its results are off by"),
            (lambda out, rows: 1 / 0, "it failed to run (ZeroDivisionError"),
        ],
    )
    def test_it_must_pass_the_trial(self, monkeypatch, spoilt, reason):
        install_stand_in(monkeypatch, spoilt)
        group = replace(GROUP, head_dim=64)
        trial = AttentionTrial(group, stale_region(group, 1), AttentionSpec(0, 2, 1.0))
        assert reason in trial.fault(FlashInferAttention, like=FlashInferAttention)

    def test_asking_for_it_never_gives_triton(self, subject, monkeypatch):
        with pytest.raises(SetupError, match="KVBATON_ATTENTION is flashinfer, but flashinfer-python is not installed"):
            backend(attention="flashinfer")
        install_stand_in(monkeypatch)
        (failure,) = examine(subject, flashinfer=True).failures
        assert "it serves only full attention" in failure.detail


@pytest.mark.parametrize("kind", ["gptq with g_idx", "w8a8", "fp8"])
def test_the_reference_reads_each_quantised_format(subject, tmp_path, kind):
    tensors, folder = {"a.weight": torch.from_numpy(noise("a", 16, 200))}, tmp_path / "quantised"
    folder.mkdir()
    if kind == "fp8":
        bits, scales = quantized(tensors["a.weight"], "block")
        save_weights({"a.weight": bits.view(torch.uint8).numpy(), "a.weight_scale": scales.numpy()}, folder)
    else:
        publish(tensors, folder, KINDS[kind])
    weights, comparer = Weights(Checkpoint(folder), torch.device(DEVICE)), reference.Comparer(CHIP, Choices())
    linear = replace(subject, function=lambda ops: {"y": ops.linear(ops.input("x", 200), {"a": 16})}, weights=weights)
    rig.Rig(linear, comparer).fill(8)
    assert [check.passed for check in comparer.checks()] == [True]
