"""Runs a model of any family on the CUDA backend, with few tokens, since Triton's interpreter is slow."""

from dataclasses import replace

import numpy as np

from kvbaton.model.sharding import expert_sizes, shards
from kvbaton_engine.backends.cuda import CudaBackend
from kvbaton_engine.backends.cuda.graphs import GraphSizes
from kvbaton_engine.models.registry import load_architecture
from support.answers import ids
from support.cuda import DEVICE, backend, load_model, on_ranks
from support.drafts import ngram
from support.families import WINDOW, write_example
from support.family_runs import NearlyRight, job, run_jobs, span_of
from support.native import assert_same_bits

TOKENS = ids(WINDOW + 7, "cuda")


def on_cuda(folder, tokens):
    """The logits of every token, from one pass."""
    model, _ = load_model(folder)
    model.run([span_of(load_architecture(folder), tokens, 0, len(tokens))])
    return model.result("logits")


def assert_ranks_change_no_bit(folder, name, stages=1, quantize=None):
    """On two ranks for each stage, with their own experts, in chunks, with a freed block, and with a row of padding."""
    folder, cut = write_example(folder, name), len(TOKENS) - 2
    arch = load_architecture(folder)
    whole, _ = load_model(folder, quantize=quantize)
    whole.run([span_of(arch, TOKENS, 0, 2)])

    def rank(links):
        model, _ = load_model(folder, 4, on=backend((3,)), quantize=quantize, links=links)
        model.run([span_of(arch, TOKENS[:cut], 0, 0, range(7))])  # the last layer goes on with no rows
        last = span_of(arch, TOKENS[cut:], cut, 2, range(7))
        freed = [
            [-1, *own[1:]] if group.window else own for group, own in zip(arch.cache_groups, last.blocks, strict=True)
        ]
        model.run([replace(last, blocks=freed)])
        return model

    ranks = on_ranks(shards(arch, 2, stages, expert_sizes(arch, 2)[-1]), rank)
    assert_same_bits(ranks[0].result("logits"), whole.result("logits"))
    loads = [first.expert_load().ravel() for first in reversed(ranks[::2])]  # ranks count from the last stage
    np.testing.assert_array_equal(np.concatenate(loads), whole.expert_load().ravel())


def assert_an_engine_changes_no_answer(folder, name):
    """Through batching, chunking, reuse, a drafter, and resuming from another worker's tokens."""

    def on(config):
        return CudaBackend(DEVICE, config, GraphSizes(()), "triton")

    folder = write_example(folder, name)
    jobs = [job(TOKENS, seed=0, max_tokens=2), job(TOKENS + ids(2, 1), seed=1, max_tokens=4), job([5], 2, max_tokens=2)]
    expected, _ = run_jobs(folder, [jobs], on=on, max_batch_size=1, kv_cache_config={"enable_block_reuse": False})

    keys = {"max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": 4}} | ngram()
    drafter = NearlyRight({each.id: tokens for each, tokens in zip(jobs, expected, strict=True)})
    committed = [[], [expected[1][0].id], []]
    answers, counters = run_jobs(folder, [jobs[:1], jobs[1:]], committed, drafter, on=on, **keys)
    assert answers == [each[len(skipped) :] for each, skipped in zip(expected, committed, strict=True)]
    assert counters.prompt_tokens_computed < 2 * len(TOKENS) - WINDOW
    assert counters.draft_tokens_accepted
