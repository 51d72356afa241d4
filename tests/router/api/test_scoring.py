"""Token ids, prompt logprobs and processed logprobs: the fields that evaluations and RL use."""

import math
import re
from pathlib import Path

import pytest

from kvbaton import RequestError
from kvbaton.config import ClusterConfig
from kvbaton_router.request import ChatRequest, CompletionRequest, limits, validate
from kvbaton_router.request.planner import Planner

PAGE = Path(__file__).parents[3] / "docs/evaluate.md"
EOS = 2
PROCESSED = {"logprobs_mode": "processed_logprobs"}
ASK = {"return_token_ids": True, "prompt_logprobs": 2, "n": 2, "temperature": 1.5, "seed": 3, "max_tokens": 3}
CHAT = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Go"}]


def test_the_python_on_the_page_runs(cluster):
    """Its blocks assert what the page claims."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text().partition("## Run lm-eval")[0], re.DOTALL)
    program = "\n".join(blocks).replace("http://127.0.0.1:8000", cluster.url)
    exec(program.replace("127.0.0.1:50051", cluster.grpc_address), names := {})
    assert len(names["when_scored"]) > 1
    assert names["rescored"]


def test_a_completion_has_ids_and_prompt_scores_in_each_choice_streamed_or_not(api):
    prompts = ["The capital of France is Oslo", "a"]
    choices = api.whole("complete", prompt=prompts, **ASK)["choices"]
    chunks = [chunk["choices"][0] for chunk in api.chunks("complete", prompt=prompts, **ASK)]
    for index, choice in enumerate(choices):
        first, *later = own = [chunk for chunk in chunks if chunk["index"] == index]
        assert choice["prompt_token_ids"] == first["prompt_token_ids"] == api.tokens(prompts[index // 2])
        assert choice["prompt_logprobs"] == first["prompt_logprobs"] == choices[index ^ 1]["prompt_logprobs"]
        assert all(chunk["prompt_token_ids"] is chunk["prompt_logprobs"] is None for chunk in later)
        assert choice["token_ids"] == [token for chunk in own for token in chunk["token_ids"]]
        assert choice["text"] == api.http.post("/detokenize", json={"tokens": choice["token_ids"]}).json()["prompt"]
        assert choice["logprobs"] is None

    assert choices[2]["prompt_logprobs"] == [None]
    (own_id, own), best, second = choices[0]["prompt_logprobs"][-1].items()
    assert (own_id, own["decoded_token"]) == (str(choices[0]["prompt_token_ids"][-1]), " Oslo")
    assert (best[1]["decoded_token"], best[1]["rank"], second[1]["rank"]) == (" Paris", 1, 2)
    assert own["rank"] > 2
    assert own["logprob"] < second[1]["logprob"] < best[1]["logprob"]


def test_a_chat_has_the_prompts_fields_at_the_top_level_and_grpc_has_the_same_values(api, client):
    answer, chunks = api.whole("chat", messages=CHAT, **ASK), api.chunks("chat", messages=CHAT, **ASK)
    assert answer["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == api.tokens(messages=CHAT)
    assert answer["prompt_logprobs"] == chunks[0]["prompt_logprobs"]
    assert sum("prompt_token_ids" in chunk for chunk in chunks) == 2

    pieces = [piece.choices[0] for piece in client.stream(messages=CHAT, **ASK)]
    for index, choice in enumerate(answer["choices"]):
        streamed = [each["token_ids"] for chunk in chunks for each in chunk["choices"] if each["index"] == index]
        own = [piece for piece in pieces if piece.index == index]
        assert choice["token_ids"] == [token for ids in streamed for token in ids]
        assert choice["token_ids"] == [token for piece in own for token in piece.token_ids]
        assert [token for piece in own for token in piece.prompt_token_ids] == answer["prompt_token_ids"]
        for token, entry in zip(own[0].prompt_logprobs[1:], answer["prompt_logprobs"][1:], strict=True):
            expected = entry[str(token.token_id)]
            assert (token.logprob, token.rank, len(token.top)) == (expected["logprob"], expected["rank"], 2)


def test_a_stream_has_the_ids_of_tokens_that_show_no_text(api):
    chunks = api.chunks("complete", return_token_ids=True, logit_bias={EOS: 100}, ignore_eos=True, max_tokens=3)
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == [EOS] * 3


@pytest.mark.parametrize(("logprobs", "prompt_logprobs", "echo"), [(0, 3, True), (3, 0, True), (1, 2, False)])
def test_logprobs_and_prompt_logprobs_do_not_change_each_other(api, logprobs, prompt_logprobs, echo):
    def choice(**fields):
        return api.whole("complete", prompt="Ice is", max_tokens=1, echo=echo, **fields)["choices"][0]

    both = choice(logprobs=logprobs, prompt_logprobs=prompt_logprobs)
    assert both["logprobs"] == choice(logprobs=logprobs)["logprobs"]
    assert both["prompt_logprobs"] == choice(prompt_logprobs=prompt_logprobs)["prompt_logprobs"]


def test_processed_logprobs_describe_what_a_grammar_and_the_temperature_leave(client):
    ask = {"prompt": "2 + 2 = ", "regex": "[345]", "temperature": 2, "seed": 1, "max_tokens": 1, "top_logprobs": 20}
    raw, processed = (client.generate(prompt_logprobs=0, **ask, **mode) for mode in ({}, PROCESSED))
    assert (processed.token_ids, processed.prompt_logprobs) == (raw.token_ids, raw.prompt_logprobs)
    weights = {each.token: math.exp(each.logprob / 2) for each in raw.logprobs[0].top if each.token in b"3 4 5".split()}
    expected = {token: math.log(weight / sum(weights.values())) for token, weight in weights.items()}
    assert {each.token: each.logprob for each in processed.logprobs[0].top} == pytest.approx(expected, abs=1e-5)


def test_the_config_sets_the_mode_and_a_request_outranks_it(smol, vocabulary, planner):
    configured = Planner(ClusterConfig(reasoning_parser="think", **PROCESSED), smol, vocabulary)
    assert configured.settings != planner.settings
    for each, mode, processed in [
        (planner, None, False),
        (configured, None, True),
        (configured, "raw_logprobs", False),
    ]:
        plan = each.plan(validate(CompletionRequest, {"prompt": "a", "logprobs_mode": mode}), 64)
        assert plan.jobs[0].processed_logprobs == processed


@pytest.mark.parametrize("field", [{"prompt_logprobs": 0}, {"return_token_ids": True}], ids=str)
def test_prompts_that_come_back_are_limited(planner, field):
    length = limits.HELD_TOKENS // limits.N + 1
    chat = validate(ChatRequest, {"messages": [{"role": "user", "content": "1" * length}], "n": limits.N} | field)
    for request in (chat, validate(CompletionRequest, {"prompt": [5] * length, "n": limits.N} | field)):
        with pytest.raises(RequestError, match=str(limits.HELD_TOKENS)) as refusal:
            planner.plan(request, 2 * length)
        assert [refusal.value.param] == list(field)


@pytest.mark.parametrize("field", [{"prompt_logprobs": -1}, {"prompt_logprobs": 21}, {"logprobs_mode": "raw_logits"}])
def test_a_value_that_is_not_served_is_refused_by_name(api, field):
    response = api.post("chat", **field)
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, list(field))
