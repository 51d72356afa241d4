"""What every registered family must show: it agrees with transformers, and its bits depend on the sequence alone."""

from functools import cache

import numpy as np
import pytest

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import StateGroup
from kvbaton.model.sharding import expert_sizes
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.registry import FAMILIES, load_architecture
from kvbaton_engine.worker.sizes import rank_sizes
from support.answers import ids
from support.block_heads import dspark, make_block_head
from support.cuda_family_runs import on_cuda
from support.drafts import blurred_copy, draft_target, ngram
from support.families import EXAMPLES, WINDOW
from support.family_runs import NearlyRight, in_one_pass, job, load_model, on_ranks, run_jobs
from support.fp8 import make_fp8_twins
from support.heads import eagle3, make_head
from support.mxfp4 import make_mxfp4_twins
from support.native import assert_same_bits
from support.truth import assert_as_close_as_bf16, truth_and_rival, without_near_ties

TOKENS = ids(70, "families")  # past every window, and past the original context of each scaled rope
JOBS = [job(TOKENS[:50], seed=0), job(TOKENS[:50] + ids(9, 1), seed=1), job(ids(5, 2), seed=2)]
OTHER_LAYOUTS = [name for name, each in EXAMPLES.items() if each.multimodal or not each.published_layout]
every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def references(example):
    """Some tokens, and what transformers makes of them."""

    def of(name):
        folder = example(name)
        tokens = without_near_ties(folder, TOKENS) if load_architecture(folder).moe else TOKENS
        return tokens, *truth_and_rival(folder, tokens)

    return cache(of)


@pytest.mark.parametrize("name", EXAMPLES)
def test_logprobs_are_as_close_to_transformers_in_fp32_as_its_own_bf16(example, references, name):
    tokens, truth, rival = references(name)
    assert_as_close_as_bf16(in_one_pass(example(name), tokens), truth, rival)


@every_family
def test_so_are_those_of_the_cuda_backend(example, references, name):
    tokens, truth, rival = (each[:64] for each in references(name))  # one tile of rows, as the interpreter is slow
    assert_as_close_as_bf16(on_cuda(example(name), tokens), truth, rival)


@pytest.mark.parametrize("name", [*FAMILIES, *OTHER_LAYOUTS])
def test_an_fp8_checkpoint_gives_the_bits_of_its_values_in_bf16(example, name, tmp_path):
    fp8, bf16 = make_fp8_twins(example(name), tmp_path)
    assert load_architecture(fp8).quantization == "fp8 channel"
    assert_same_bits(in_one_pass(fp8, TOKENS), in_one_pass(bf16, TOKENS))


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_text", "qwen3_next"])
def test_so_do_scales_by_block_where_a_matrix_is_cut_or_reordered_by_head(example, name, tmp_path):
    fp8, bf16 = make_fp8_twins(example(name), tmp_path, in_blocks=True)
    assert load_architecture(fp8).quantization == "fp8 block"
    assert_same_bits(in_one_pass(fp8, TOKENS), in_one_pass(bf16, TOKENS))


def test_stacked_fp8_experts_on_the_cuda_backend_are_off_only_by_the_rounding_of_activations(example, tmp_path):
    fp8, bf16 = make_fp8_twins(example("qwen3_moe stacked, renormalised"), tmp_path)
    tokens = without_near_ties(bf16, TOKENS[:3], margin=0.3)
    actual, expected = on_cuda(fp8, tokens), in_one_pass(bf16, tokens)
    assert (np.linalg.norm(actual - expected, axis=1) < 0.15 * np.linalg.norm(expected, axis=1)).all()


def test_longrope_takes_the_short_factors_if_no_sequence_can_pass_the_original_length(example):
    folder, tokens = example("phi3"), TOKENS[:32]
    short, long = (load_architecture(folder, max_seq_len=length) for length in (32, 33))
    assert_as_close_as_bf16(in_one_pass(folder, tokens, short), *truth_and_rival(folder, tokens))
    assert long == load_architecture(folder)
    assert str(short.rope) != str(long.rope)  # so workers that differ in it refuse to pair


@pytest.mark.parametrize("fp8_kv", [False, True])
@every_family
def test_batching_chunking_and_freed_blocks_change_no_bit(example, name, fp8_kv):
    folder, random, size, each = example(name), np.random.default_rng(0), 5, 14
    arch, sequences = load_architecture(folder), [TOKENS, ids(45, 1), ids(2, 2)]
    model = load_model(folder, arch, size, each * len(sequences), threads=2, fp8_kv=fp8_kv)
    tables = [random.permutation(each * len(sequences)).reshape(-1, each).tolist() for _ in arch.cache_groups]
    rows = [[] for _ in sequences]

    def blocks_of(group, table, start, count):
        if isinstance(group, StateGroup):  # no span's length is a multiple of the table's
            return [table[start % each], *[-1] * (count - 1), table[(start + count) % each]]
        freed = max(0, start - group.window + 1) // size if group.window else 0
        return [-1] * freed + table[freed:]

    def next_span(i):
        start = len(rows[i])
        tokens = sequences[i][start : start + random.choice([1, 1, 2, 5, WINDOW + 3])]
        groups = zip(arch.cache_groups, tables, strict=True)
        return Span(
            tokens, start, [blocks_of(group, table[i], start, len(tokens)) for group, table in groups], len(tokens)
        )

    while waiting := [i for i, sequence in enumerate(sequences) if len(rows[i]) < len(sequence)]:
        spans = {i: next_span(i) for i in random.permutation(waiting)[: random.integers(1, len(waiting) + 1)]}
        logits = iter(model.forward(list(spans.values())).values.copy())
        for i, span in spans.items():
            rows[i] += [next(logits) for _ in span.tokens]
    for sequence, logits in zip(sequences, rows, strict=True):
        assert_same_bits(np.stack(logits), in_one_pass(folder, sequence, fp8_kv=fp8_kv))


def assert_no_split_changes_a_bit(folder, arch):
    expected, sizes = in_one_pass(folder, TOKENS, arch), expert_sizes(arch, 4)
    if arch.quantization and arch.moe:  # a format only cares how a matrix is cut, and this size cuts experts both ways
        sizes = [2]
    for split in [(2, 3, expert_sizes(arch, 2)[-1]), *((4, 1, size) for size in sizes)]:
        assert_same_bits(on_ranks(folder, arch, split, TOKENS, 40, 3), expected[-3:])


@pytest.mark.parametrize("quantize", [None, "fp8", "int4"])
@pytest.mark.parametrize("name", [*FAMILIES, "gemma4 with experts"])
def test_tensor_pipeline_and_expert_parallelism_change_no_bit(example, name, quantize):
    assert_no_split_changes_a_bit(example(name), load_architecture(example(name), quantize))


def test_mxfp4_experts_stay_packed_and_give_the_bits_of_their_values_in_bf16(example, tmp_path):
    packed, bf16 = make_mxfp4_twins(example("gpt_oss in blocks of 32"), tmp_path)
    assert_same_bits(in_one_pass(packed, TOKENS), in_one_pass(bf16, TOKENS))
    assert_no_split_changes_a_bit(packed, load_architecture(packed))
    narrow, wide = (rank_sizes(folder, WorkerConfig())[0].weight_bytes for folder in (packed, bf16))
    assert wide - narrow == 3 * 6 * 3 * 96 * 64 * (16 - 4.25) / 8  # layers, experts, matrices and their shape


@pytest.fixture(scope="module")
def alone(example):
    """The answers to `JOBS`, one at a time, from cold and with no drafter."""
    cold = {"max_batch_size": 1, "kv_cache_config": {"enable_block_reuse": False}}
    return cache(lambda name: run_jobs(example(name), [JOBS], **cold)[0])


@every_family
def test_preemption_and_refused_drafts_change_no_answer(example, alone, name):
    jobs = [job(each.prompt, each.sampling.seed, copy=copy) for copy in "ab" for each in JOBS]
    drafter = NearlyRight({each.id: answer for each, answer in zip(jobs, 2 * alone(name), strict=True)})
    pool = {"tokens_per_block": 4, "max_tokens": 96}
    answers, counters = run_jobs(example(name), [jobs], drafter=drafter, kv_cache_config=pool, **ngram())
    assert answers == 2 * alone(name)
    assert counters.preemptions
    assert counters.draft_tokens_proposed > counters.draft_tokens_accepted > 20


@pytest.mark.parametrize("drafter", ["DraftTarget", "Eagle3", "DSpark"])
@every_family
def test_reuse_drafts_and_resuming_change_no_answer(example, alone, name, drafter, tmp_path, caplog):
    folder, expected, arch = example(name), alone(name), load_architecture(example(name))
    recurrent = any(isinstance(group, StateGroup) for group in arch.cache_groups)  # such a model cannot draft
    if drafter == "DraftTarget":
        speculation = draft_target(example("llama") if recurrent else blurred_copy(folder, tmp_path, noise=0.03))
    elif drafter == "DSpark":  # it borrows the target's embedding and LM head, and reads its last layer too
        speculation = dspark(make_block_head(tmp_path, folder, "specforge", captured=(0, 2, arch.layers)))
    else:
        speculation = eagle3(make_head(tmp_path, layer={"hidden_size": arch.hidden_size}), 2)
    caplog.clear()  # transformers may have warned as it wrote a checkpoint

    keys = {"max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": 4}} | speculation
    answers, counters = run_jobs(folder, [JOBS[:1], JOBS[1:]], **keys)
    assert answers == expected
    assert counters.prompt_tokens_computed < sum(len(each.prompt) for each in JOBS) - 40
    assert counters.draft_tokens_proposed > counters.draft_tokens_accepted
    assert drafter != "DraftTarget" or recurrent or counters.draft_tokens_accepted  # a random head is seldom right
    assert not caplog.records  # a drafter's failure is only logged

    # As after a failover: another worker has only the tokens that were committed.
    resumed, _ = run_jobs(folder, [JOBS], committed=[[token.id for token in each[:9]] for each in expected], **keys)
    assert resumed == [each[9:] for each in expected]
