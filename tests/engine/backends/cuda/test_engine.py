"""The real scheduler, runner and drafters on the CUDA backend."""

import pytest

from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules
from kvbaton_engine.backends.cuda import CudaBackend
from kvbaton_engine.backends.cuda.graphs import GraphSizes
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from support.answers import FOUR_LETTERS, ids
from support.block_heads import dspark, make_block_head
from support.checkpoints import make_checkpoint
from support.cuda import DEVICE
from support.heads import eagle3, make_head
from support.stepped import load_core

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


def answers(model, **keys):
    """Each job's tokens with their logprobs, and the worker's counters."""
    cache = {"max_tokens": 64, "tokens_per_block": 4, "dtype": "fp8"} | keys.pop("kv_cache_config", {})
    core = load_core(
        model,
        lambda config: CudaBackend(DEVICE, config, GraphSizes.of(config), "triton"),
        kv_cache_config=cache,
        quantization="fp8",
        **keys,
    )
    scheduler, runner, tokens = core.engine.scheduler, core.engine._runner, {job.id: [] for job in JOBS}
    for job in JOBS:
        job.stop.CopyFrom(StopRules(max_tokens=5))
        scheduler.add([Answer(PreparedJob(job, core.vocabulary), Choice())])
    for chunks in iter(scheduler.schedule, []):
        runner.run(chunks)
        if runner.speculation:
            runner.draft(chunks)
        for update in filter(None, (chunk.outcome.update for chunk in chunks)):
            assert not update.HasField("failure"), update
            tokens[update.job_id] += update.tokens
        scheduler.retire(chunks)
    assert scheduler.block_manager.in_use == 0
    return tokens, core.counters


@pytest.fixture(scope="module")
def plain(model):
    cache = {"enable_block_reuse": False, "tokens_per_block": 32}
    return answers(model, max_batch_size=1, cuda_graph_config={"enabled": False}, kv_cache_config=cache)[0]


@pytest.mark.parametrize("drafter", ["DraftTarget", "Eagle3", "DSpark"])
def test_chunks_reuse_graphs_and_drafts_change_no_answer(model, plain, tmp_path, drafter, caplog):
    if drafter == "DSpark":
        shape = {"block_size": 2, "draft_vocab_size": 4, "layer": {"num_hidden_layers": 1}}
        speculation = dspark(make_block_head(tmp_path, model, "speculators", **shape))
    else:
        head = make_head(tmp_path, draft_vocab_size=4, layer={"vocab_size": VOCAB})
        speculation = eagle3(head if drafter == "Eagle3" else model, 2, decoding_type=drafter)
    tokens, counters = answers(model, max_num_tokens=8, cuda_graph_config={"batch_sizes": [2]}, **speculation)
    assert tokens == plain
    assert [len(each) for each in tokens.values()] == [5, 5]
    assert counters.prompt_tokens_computed <= sum(len(job.prompt) for job in JOBS) - 5
    assert counters.draft_tokens_accepted > 0
    assert not caplog.records  # a drafter's failure is only logged
