"""The real engine and drafters on the CUDA backend: they change no answer, and the host reads once in a step."""

from concurrent.futures import Future

import numpy as np
import pytest
import torch

from kvbaton.model.sharding import shards
from kvbaton.v1.job_pb2 import Job, Sampling
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.pending import pending_rows
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.ranks.messages import decode_pass, encode_pass
from support.answers import FOUR_LETTERS, ids
from support.block_heads import dflash, dspark, make_block_head
from support.checkpoints import make_checkpoint
from support.cuda import DEVICE, ON_GPU, load_model, on_ranks
from support.cuda_serving import ALONE, assert_mtp_changes_no_answer_and_a_step_reads_once, assert_stalls, serve
from support.drafts import draft_target, ngram, suffix_automaton
from support.heads import eagle3, make_head
from support.native import assert_same_bits
from support.reads import watching_the_host

VOCAB = 203
PROMPT = [token % VOCAB for token in ids(11, 0)]
SAMPLING = {"seed": 5, "top_p": 0.9, "repetition_penalty": 1.1, "logit_bias": FOUR_LETTERS}
JOBS = [
    Job(id=str(index), prompt=prompt, sampling=Sampling(temperature=index * 3, **SAMPLING), top_logprobs=2)
    for index, prompt in enumerate([PROMPT, [*PROMPT[:6], 9, 8]])  # the second reuses a block and part of the next
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", vocab_size=VOCAB, num_hidden_layers=1)


class AnyToken:
    """A grammar that allows everything, at once."""

    first_mask = np.full(-(-VOCAB // 32), -1, np.int32)

    def request(self, request):
        assert all(type(token) is int for token in request.drafts)
        (masks := Future()).set_result([self.first_mask] * (1 + len(request.drafts)))
        return masks


TOGETHER = {"max_num_tokens": 8, "cuda_graph_config": {"batch_sizes": [2]}}
BLOCK = {"draft_vocab_size": 4, "layer": {"num_hidden_layers": 1}}
DRAFTERS = {
    "NGram": lambda folder, model: ngram(2),
    "SA": lambda folder, model: suffix_automaton(2),
    "DraftTarget": lambda folder, model: draft_target(model, 2),
    "Eagle3": lambda folder, model: eagle3(make_head(folder, draft_vocab_size=4, layer={"vocab_size": VOCAB}), 2),
    "DFlash": lambda folder, model: dflash(make_block_head(folder, model, "z-lab", block_size=3, layer=BLOCK["layer"])),
    "DSpark": lambda folder, model: dspark(make_block_head(folder, model, "speculators", block_size=2, **BLOCK)),
}


@pytest.fixture(autouse=True)
def the_drafter_never_fails(caplog):
    yield
    assert not caplog.get_records("call")  # its failure is only logged


@pytest.fixture(scope="module")
def plain(model):
    return serve(model, JOBS, **ALONE)


def test_with_no_drafter_a_step_reads_once(plain):
    assert [len(each) for each in plain.tokens.values()] == [5, 5]
    assert_stalls(plain)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_chunks_reuse_graphs_and_drafts_change_no_answer_and_a_step_reads_once(model, plain, tmp_path, drafter):
    served = serve(model, JOBS, **TOGETHER, **DRAFTERS[drafter](tmp_path, model))
    assert served.tokens == plain.tokens
    assert served.counters.prompt_tokens_computed <= sum(len(job.prompt) for job in JOBS) - 5
    assert served.counters.draft_tokens_proposed > 0
    assert served.counters.draft_tokens_accepted > 0 or drafter in ("NGram", "SA")
    assert_stalls(served)
    assert not any(step.eager_passes for step in served.steps if not any(c.prefills for c in step.chunks))


def test_mtp_changes_no_answer_and_a_step_reads_once(example):
    """`make test-models` has DeepSeek's."""
    assert_mtp_changes_no_answer_and_a_step_reads_once(example("qwen3_5_text"))


def test_rejection_sampling_confidences_and_all_logprobs_cost_no_further_read(model, tmp_path):
    job = Job(id="0", prompt=PROMPT[:5], sampling=Sampling(temperature=3, **SAMPLING), score_prompt=True)
    job.top_logprobs, job.processed_logprobs = 2, True
    drafter = DRAFTERS["DSpark"](tmp_path, model)
    drafter["speculative_config"] |= {"adaptive": True, "use_rejection_sampling": True}
    served = serve(model, [job], **drafter, **TOGETHER)
    assert served.counters.draft_tokens_accepted > 0
    assert_stalls(served)


def test_a_grammar_costs_one_more_read_where_it_meets_pending_drafts(model, plain):
    served = serve(model, JOBS[1:], AnyToken(), **TOGETHER, **draft_target(model, 2))
    assert served.tokens["1"] == plain.tokens["1"]
    assert served.counters.draft_tokens_accepted > 0
    assert_stalls(served, lambda step: 1 + any(chunk.drafts for chunk in step.chunks))


def test_drafts_that_are_handed_off_cost_one_more_read_with_their_distributions(model):
    served = serve(model, JOBS[1:], hands_off=True, **TOGETHER, **draft_target(model, 2, use_rejection_sampling=True))
    message = served.steps[0].chunks[0].outcome.proposal.to_message()
    assert [len(q.probabilities) for q in message.distributions] == [VOCAB] * 2
    assert_stalls(served, lambda step: 1 + any(chunk.outcome.proposal for chunk in step.chunks))


def test_other_ranks_get_pending_drafts_from_rank_0s_device_and_no_bad_id_gets_through(model):
    whole, _ = load_model(model)
    expected = whole.forward([Span([7, 9, 0, VOCAB - 1], 0, [[0]], 4)]).values
    spans = [Span([7, *pending_rows(torch.tensor([9, -1, VOCAB], device=DEVICE))], 0, [[0]], 4)]

    def rank(links):
        shard, _ = load_model(model, links=links)
        return shard.forward(decode_pass(encode_pass([], spans))[1] if links.shard.rank else spans).values

    assert_same_bits(on_ranks(shards(load_architecture(model), 2, 1), rank)[0], expected)


@pytest.mark.skipif(ON_GPU, reason="it watches the interpreter")
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.cpu().numpy().tolist(),
        lambda x: x.to("cpu"),
        lambda x: x.tolist(),
        lambda x: np.asarray(x),
        lambda x: 1 if x[0] else 0,
        lambda x: x[x[0]],
        lambda x: x[x > 1],
        lambda x: torch.nonzero(x),
        lambda x: x.unique(),
    ],
)
def test_the_watch_sees_each_way_of_reading(read):
    x = torch.arange(4)
    with watching_the_host() as timeline:
        x.index_select(0, x[:2]).add(x[x[:2]])
        assert timeline == []
        read(x)
    assert timeline == ["read"]
