"""A checkpoint's own next-token layer as the drafter: its drafts are transformers', and no answer changes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from kvbaton.config import WorkerConfig, parse_config
from kvbaton.setup_error import SetupError
from kvbaton_engine.worker.plan import plan_worker
from support.answers import FOUR_LETTERS, ids
from support.drafting import BLOCK, JOBS, Worker, job, outcome
from support.drafts import blurred_copy, mtp
from support.mtp_runs import assert_a_cluster_drafts_as_one_worker

FAMILIES = ["deepseek_v3", "qwen3_5_moe_text"]
COLD = {"enable_block_reuse": False}


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    """A drafter's failure is only logged. So is a cache entry that the layer and its target keep replacing."""
    yield
    assert not [record for record in caplog.get_records("call") if record.name.startswith("kvbaton")]


def deepseek_layer(model, folder):
    """transformers' own, which finds its weights by their published names."""
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}\..*"]  # not 61
    layers = MtpModel.from_pretrained(model)
    return lambda tokens, states: layers.forward_layer(0, states, torch.arange(tokens.shape[1])[None], None, tokens)


def qwen_layer(model, folder):
    """transformers has none. This is what vLLM's `Qwen3_5MultiTokenPredictor` computes, from transformers' parts."""
    inner, stored = model.model, load_file(folder / "model.safetensors")
    layer = inner.layers[model.config.layer_types.index("full_attention")]  # which the tiny checkpoint copies

    def norm(x, name):
        scale = x.square().mean(-1, keepdim=True).add(model.config.rms_norm_eps).rsqrt()
        return x * scale * (1 + stored[f"mtp.{name}.weight"].float())

    def run(tokens, states):
        parts = norm(inner.embed_tokens(tokens), "pre_fc_norm_embedding"), norm(states, "pre_fc_norm_hidden")
        x, length = torch.cat(parts, -1) @ stored["mtp.fc.weight"].float().T, tokens.shape[1]
        angles = inner.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        return norm(layer(x, position_embeddings=angles, attention_mask=mask), "norm")

    return run


@pytest.mark.parametrize(
    ("name", "reference"), [("deepseek_v3", deepseek_layer), ("qwen3_5_text", qwen_layer), (FAMILIES[1], qwen_layer)]
)
@torch.no_grad()
def test_each_drafts_distribution_is_the_references(example, name, reference):
    """From the tokens alone, so the target's states, their shift, and the states that are fed back all count."""
    folder = example(name)
    worker = Worker(folder, mtp(use_rejection_sampling=True), max_num_tokens=8)
    (answer,) = worker.run([job(0, ids(19, 0), max_tokens=14, temperature=1)])
    assert 0 < answer.drafts_accepted < answer.drafts_proposed

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    layer, errors = reference(model, folder), [[], [], []]
    targets_states = model.model(torch.tensor([answer.tokens[:]])).last_hidden_state
    for (_, _, length), proposal in worker.drafts.items():
        tokens, states = answer.tokens[1:length], targets_states[:, : length - 1]
        for place, (draft, q) in enumerate(zip(proposal.tokens, proposal.distributions, strict=True)):
            state = layer(torch.tensor([tokens]), states)[:, -1:]
            expected = model.lm_head(state)[0, 0].log_softmax(-1).numpy()
            errors[place].append(np.std(np.log(q) - expected) / np.std(expected))
            tokens, states = [*tokens, draft], torch.cat([states, state], 1)
    # The median, because rounding may send a token to another expert.
    assert all(len(each) >= 3 and np.median(each) < 0.05 for each in errors), errors


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, example):
    return example(request.param)


@pytest.fixture(scope="module")
def plain(model):
    worker = Worker(model, {})
    worker.run(JOBS, choices=2)
    return worker.said


@pytest.fixture(scope="module")
def at_every_position(model):
    worker = Worker(model, mtp(), withhold=True, cache=COLD)
    worker.run(JOBS, choices=2)
    return worker.tokens()


def test_batched_chunked_and_warm_it_drafts_as_alone_and_changes_no_answer(model, plain, at_every_position):
    single = Worker(model, mtp(), cache=COLD)
    alone = [single.run([each])[0] for each in JOBS]
    assert 0 < sum(a.drafts_accepted for a in alone) < sum(a.drafts_proposed for a in alone)
    worker = Worker(model, mtp(), max_num_tokens=29)
    for warm in (False, True):
        worker.said.clear()
        answers = worker.run(JOBS)
        assert worker.said == {key: tokens for key, tokens in plain.items() if key[1] == 0}
        assert worker.tokens().items() <= at_every_position.items()
        assert not warm or outcome(answers) == outcome(alone)
        assert not warm or all(answer.cached_tokens == answer.prompt_length - 1 for answer in answers)


def test_choices_and_preempted_answers_draft_as_if_alone(model, plain, at_every_position):
    worker = Worker(model, mtp(), pool=112)
    assert sum(answer.drafts_accepted for answer in worker.run(JOBS, choices=2))
    assert worker.core.counters.preemptions > 0
    assert worker.said == plain
    assert worker.tokens().items() <= at_every_position.items()


@pytest.mark.parametrize("max_tokens", range(BLOCK, BLOCK + 3))
def test_the_next_turn_resumes_where_an_answer_ended_among_its_drafts(model, max_tokens):
    warm, cold = Worker(model, mtp()), Worker(model, mtp())
    (first,) = warm.run([job(0, ids(11, 0), max_tokens=max_tokens, logit_bias=FOUR_LETTERS)])
    turn = job(1, first.tokens[:] + ids(3, 1), max_tokens=6)
    assert warm.run([turn])[0].cached_tokens == len(first.tokens) - 1
    cold.run([turn])
    assert warm.said["1", 0] == cold.said["1", 0]
    assert warm.tokens() == cold.tokens() != {}


@pytest.mark.parametrize(
    "keys", [{"quantization": "fp8", "cache": {"dtype": "fp8"}}, {"quantization": "int8"}], ids=str
)
def test_it_is_converted_with_its_target(model, keys):
    plain, worker = Worker(model, {}, **keys), Worker(model, mtp(), **keys)
    plain.run(JOBS[:2])
    assert sum(answer.drafts_accepted for answer in worker.run(JOBS[:2]))
    assert worker.said == plain.said


def test_across_a_handoff_and_a_failover_it_drafts_as_on_one_worker(example, tmp_path):
    """`make test-models` has both families, under TP and PP."""
    assert_a_cluster_drafts_as_one_worker(example("qwen3_5_moe_text"), tmp_path, "generation_first")


def test_a_model_that_was_saved_without_the_layer_can_take_its_base_models(example, tmp_path):
    base, tuned = example("qwen3_5_text"), blurred_copy(example("qwen3_5_text"), tmp_path)
    tensors = load_file(tuned / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "mtp" not in name}, tuned / "model.safetensors")
    with pytest.raises(SetupError, match="was saved without its weights"):
        plan_worker(tuned, WorkerConfig(**mtp()))
    with pytest.raises(SetupError, match="must have the target's architecture"):
        plan_worker(tuned, WorkerConfig(**mtp(speculative_model=str(example("deepseek_v3")))))
    assert Worker(tuned, mtp(speculative_model=str(base))).run(JOBS[:1])[0].drafts_accepted


def test_tensorrt_llms_keys_are_honoured_or_have_no_effect():
    keys = {
        "decoding_type": "MTP",
        "num_nextn_predict_layers": 2,
        "use_mtp_vanilla": True,
        "mtp_eagle_one_model": False,
    }
    strict = {"use_relaxed_acceptance_for_thinking": False, "relaxed_topk": 1, "relaxed_delta": 0.0}
    config = parse_config({"speculative_config": keys | strict})
    assert config.generation_servers.speculative_config.max_draft_len == 2
    assert config.ignored_keys == ("speculative_config.mtp_eagle_one_model", "speculative_config.use_mtp_vanilla")
    unused = parse_config({"speculative_config": {"num_nextn_predict_layers": 0}})
    assert unused.generation_servers.speculative_config is None
