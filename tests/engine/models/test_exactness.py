"""A whole model's logits are a function of the sequence alone."""

import numpy as np
import pytest

from kvbaton_engine.backends.base import Span
from support.checkpoints import smol_folder
from support.fp8 import make_fp8_checkpoint
from support.native import INSTRUCTION_SETS, assert_same_bits, backend, load_model


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1003, size=count).tolist()


def alone(folder, sequence, **options):
    model, _ = load_model(folder, on=backend(threads=1), **options)
    return model.forward([Span(sequence, 0, [range(32)], len(sequence))]).values


def interleaved(folder, sequences, tokens_per_block, on, seed, chunks=(1, 1, 2, 5, 13, 64), **options):
    """Each sequence's logits, computed in random chunks, in random company, on scattered blocks."""
    random = np.random.default_rng(seed)
    each = -(-max(map(len, sequences)) // tokens_per_block)
    model, kv = load_model(folder, tokens_per_block, len(sequences) * each * tokens_per_block, on=on, **options)
    tables = random.permutation(len(kv)).reshape(-1, each).tolist()
    rows = [[] for _ in sequences]
    while waiting := [i for i, sequence in enumerate(sequences) if len(rows[i]) < len(sequence)]:
        batch = random.permutation(waiting)[: random.integers(1, len(waiting) + 1)]
        parts = {i: sequences[i][len(rows[i]) :][: random.choice(chunks)] for i in batch}
        values = iter(
            model.forward([Span(p, len(rows[i]), [tables[i]], len(p)) for i, p in parts.items()]).values.copy()
        )
        for i, part in parts.items():
            rows[i] += [next(values) for _ in part]
    return [np.stack(sequence) for sequence in rows]


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_chunks_mates_blocks_and_threads_change_no_bit(small, family, isa):
    folder = small(family, sharded=False)
    sequences = [tokens(count, count) for count in (530, 257, 40, 1)]
    expected = [alone(folder, sequence) for sequence in sequences]
    for threads, tokens_per_block in [(1, 1), (2, 16), (3, 37)]:
        actual = interleaved(folder, sequences, tokens_per_block, backend(isa, threads), threads)
        assert_same_bits(np.concatenate(actual), np.concatenate(expected))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_nor_do_they_with_fp8_weights_and_kv(small, tmp_path, isa):
    folder = make_fp8_checkpoint(small("qwen2", sharded=False), tmp_path, kv_scales=True)
    sequences = [tokens(count, count) for count in (300, 40, 1)]
    expected = [alone(folder, sequence, fp8_kv=True) for sequence in sequences]
    for threads, tokens_per_block in [(2, 1), (3, 37)]:
        actual = interleaved(folder, sequences, tokens_per_block, backend(isa, threads), threads, fp8_kv=True)
        assert_same_bits(np.concatenate(actual), np.concatenate(expected))


def test_a_real_model_has_the_same_bits_on_every_instruction_set():
    sequences = [tokens(21), tokens(6, 1)]
    expected = alone(smol_folder(), sequences[0])
    for isa in INSTRUCTION_SETS:
        assert_same_bits(interleaved(smol_folder(), sequences, 5, backend(isa), 0)[0], expected)


def test_logit_rows_are_the_last_of_each_span_in_order(small):
    folder = small("llama", sharded=False)
    a, b = tokens(20), tokens(9, 1)
    model, _ = load_model(folder)
    assert len(model.forward([Span(a[:4], 0, [[0]], 0)]).values) == 0
    logits = model.forward([Span(a[4:], 4, [[0]], 3), Span(a, 0, [[1]], 0), Span(b, 0, [[2]], 1)])
    assert_same_bits(logits.values, np.concatenate([alone(folder, a)[-3:], alone(folder, b)[-1:]]))
    assert model.forward([]).sample([]) == []


def test_corrupt_kv_harms_only_its_own_sequence_and_pass(small):
    folder = small("qwen2", sharded=False)
    sequence = tokens(12)
    model, _ = load_model(folder)
    values = model.forward([Span([1] * 12, 5, [[1]], 12), Span(sequence, 0, [[0]], 12)]).values  # block 1 is stale NaN
    assert np.isnan(values[:12]).all()
    assert_same_bits(values[12:], alone(folder, sequence))
    assert_same_bits(model.forward([Span(sequence, 0, [[1]], 12)]).values, alone(folder, sequence))


def test_two_models_on_one_backend_keep_their_own_logits(small):
    folders, shared = [small(family, sharded=False) for family in ("llama", "qwen3")], backend()
    results = [load_model(folder, on=shared)[0].forward([Span(tokens(7), 0, [[0]], 7)]) for folder in folders]
    for folder, logits in zip(folders, results, strict=True):
        assert_same_bits(logits.values, alone(folder, tokens(7)))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_tiny_checkpoints_would_show_a_wrong_block(small, family):
    model, _ = load_model(small(family, sharded=False), 16)
    model.forward([Span(tokens(48), 0, [[0, 1, 2]], 0), Span(tokens(16, 1), 0, [[3]], 0)])
    right, wrong = (model.forward([Span(tokens(32, 2), 48, [[b, 1, 2, 4, 5]], 32)]).values.argmax(1) for b in (0, 3))
    assert (right != wrong).mean() > 0.3
