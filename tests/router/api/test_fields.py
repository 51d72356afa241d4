"""Each request field does what it says."""

import json
import re
import struct

import jsonschema
import pytest

from kvbaton_router.request import ChatRequest, CompletionRequest

EOS = 2
COUNTING = "one two three four five six seven eight nine ten one two three four five"


def texts(answer):
    assert [choice["index"] for choice in answer["choices"]] == list(range(len(answer["choices"])))
    return [choice["text"] for choice in answer["choices"]]


def test_seeded_choices_differ_and_share_one_prefill(cluster, api, cold_tokens):
    def computed():
        return sum(worker["prompt_tokens_computed"] for worker in cluster.workers())

    before, ask = computed(), {"prompt": cold_tokens(40), "temperature": 1.5, "seed": 7, "ignore_eos": True}
    answer = api.whole("complete", n=4, **ask)
    assert len(set(texts(answer))) == 4
    assert computed() - before == answer["usage"]["prompt_tokens"] == 40
    assert answer["usage"]["completion_tokens"] == 16
    assert texts(answer)[0] == api.text(**ask)
    cluster.wait_clean()


def test_every_form_of_prompt_gives_matching_choices_in_order(api):
    prompts = ["The capital of France is", COUNTING, "def main("]
    ids = [api.tokens(prompt) for prompt in prompts]
    alone = [texts(api.whole("complete", prompt=prompt))[0] for prompt in prompts]
    assert len(set(alone)) == 3
    assert texts(api.whole("complete", prompt=ids[1])) == [alone[1]]
    assert texts(api.whole("complete", prompt=ids)) == alone

    answer = api.whole("complete", prompt=prompts, n=2)
    assert texts(answer) == [text for text in alone for _ in range(2)]
    assert answer["usage"]["prompt_tokens"] == sum(map(len, ids))
    streamed = [""] * 6
    for chunk in api.chunks("complete", prompt=prompts, n=2):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == texts(answer)


def test_echo_scores_every_position_cold_and_warm(api):
    prompt = "Échos: naïve café 🙂, and a prompt that no other test sends."
    cold, warm = (api.whole("complete", prompt=prompt, echo=True, logprobs=2, max_tokens=0, n=2) for _ in range(2))
    choice = cold["choices"][0]
    scores = choice["logprobs"]
    assert cold["choices"] == warm["choices"]
    assert cold["choices"][1]["logprobs"] == scores
    assert (choice["text"], choice["finish_reason"], cold["usage"]["completion_tokens"]) == (prompt, "length", 0)
    assert {len(column) for column in scores.values()} == {len(api.tokens(prompt))}
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    for token, logprob, top, offset in list(zip(*scores.values(), strict=True))[1:]:
        assert top[token] == logprob < 0
        assert token.startswith("bytes:") or prompt[offset:].startswith(token)


def test_a_scored_prompt_has_the_bits_that_generating_it_gave(api):
    made = api.whole("complete", logprobs=0, echo=True)["choices"][0]
    scored = api.whole("complete", prompt=made["text"], logprobs=0, echo=True, max_tokens=0)["choices"][0]
    assert scored["logprobs"] == made["logprobs"]
    for logprob in made["logprobs"]["token_logprobs"][1:]:
        assert struct.unpack("f", struct.pack("f", logprob)) == (logprob,)
    chunks = [chunk["choices"][0]["logprobs"] for chunk in api.chunks("complete", logprobs=0, echo=True)]
    assert {key: [item for chunk in chunks for item in chunk[key]] for key in chunks[0]} == made["logprobs"]


def test_text_parts_and_the_developer_role_are_plain_spellings(api):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\nthere"}]
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]
    fancy = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    answers = [api.whole("chat", messages=messages, logprobs=True)["choices"] for messages in (plain, fancy)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(("endpoint", "shape"), [("chat", ChatRequest), ("complete", CompletionRequest)])
def test_every_optional_field_may_be_null(api, endpoint, shape):
    nulls = dict.fromkeys([*shape.model_fields.keys() - {"messages", "prompt"}, "suffix", "best_of", "audio", "user"])
    assert api.whole(endpoint, **nulls | {"max_tokens": 1})["usage"]["completion_tokens"] == 1
    assert len(api.whole(endpoint, **nulls | {"stop_token_ids": [EOS], "logit_bias": {EOS: 100}})["choices"]) == 1


def test_the_servers_own_message_may_be_sent_back(api, weather_tool):
    cut_short = api.whole("chat", tools=[weather_tool], tool_choice="required", max_tokens=14)["choices"][0]
    assert cut_short["finish_reason"] == "length"
    nulls = dict.fromkeys(["refusal", "audio", "function_call", "tool_calls", "annotations"])
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"ci'}}]}
    user = {"role": "user", "content": "Go on."}
    messages = [user, nulls | api.whole("chat")["choices"][0]["message"], user, cut_short["message"], broken, user]
    assert api.post("chat", messages=messages, max_tokens=1).status_code == 200


def test_a_stop_string_over_several_tokens_never_leaks(api):
    assert api.text(prompt=COUNTING) == " six seven eight nine"
    assert api.text(prompt=COUNTING, stop="ven eight ni") == " six se"
    assert (
        api.text(prompt=COUNTING, stop=["", "ven eight ni"], include_stop_str_in_output=True) == " six seven eight ni"
    )


def test_held_text_is_released_when_max_tokens_cuts_a_stop_string_short(api):
    assert api.text(prompt=COUNTING, stop="ven eight ni", max_tokens=3) == " six seven eight"


def test_stop_token_ids_end_the_answer(api):
    answer = api.whole("complete", prompt=COUNTING, stop_token_ids=api.tokens(" eight"))
    assert (texts(answer), answer["choices"][0]["finish_reason"]) == ([" six seven"], "stop")
    assert answer["usage"]["completion_tokens"] == 3


def test_min_tokens_holds_off_the_end(api):
    answer = api.whole("complete", logit_bias={EOS: 100}, min_tokens=3, max_tokens=9)
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (4, "stop")


def test_special_tokens_show_only_when_asked_for(api):
    ask = {"logit_bias": {EOS: 100}, "ignore_eos": True, "max_tokens": 2}
    assert api.text(**ask) == ""
    assert api.text(**ask, skip_special_tokens=False) == "<|im_end|>" * 2


@pytest.mark.parametrize(
    "narrow", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0}, {"min_p": 1}], ids=str
)
def test_the_narrowest_sampling_is_greedy(api, narrow):
    assert texts(api.whole("complete", **{"temperature": 2} | narrow)) == texts(api.whole("complete"))


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 9}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_a_penalty_changes_a_greedy_answer(api, penalty):
    ask = {"prompt": "Roses are red, and", "min_tokens": 32, "max_tokens": 32}
    assert texts(api.whole("complete", **ask, **penalty)) != texts(api.whole("complete", **ask))


def test_any_answer_can_be_replayed_from_its_seed(api):
    ask = {"temperature": 2, "ignore_eos": True}
    first, second = (api.whole("complete", **ask) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert api.text(**ask, seed=first["seed"]) == texts(first)[0]
    assert first["system_fingerprint"] == second["system_fingerprint"] != ""


def test_a_seed_is_any_64_bits(api):
    answers = [api.whole("complete", temperature=2, seed=seed) for seed in (-1, 2**64 - 1, -(2**63))]
    assert [answer["seed"] for answer in answers] == [-1, 2**64 - 1, -(2**63)]
    assert texts(answers[0]) == texts(answers[1]) != texts(answers[2])


def test_the_length_limit_has_two_names_and_a_default(api):
    assert api.whole("chat", max_completion_tokens=2.0)["usage"]["completion_tokens"] == 2
    assert api.whole("complete", max_tokens=None, ignore_eos=True)["usage"]["completion_tokens"] == 16


def test_truncation_keeps_the_end_of_the_prompt(api):
    long = "word " * 20_000 + COUNTING
    kept = api.whole("complete", prompt=long, truncate_prompt_tokens=4, echo=True)
    assert kept["usage"]["prompt_tokens"] == 4
    assert texts(kept) == [api.text(prompt=" two three four five", echo=True)]


def test_usage_may_come_with_every_chunk(api):
    chunks = api.chunks("chat", ignore_eos=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-2:] == [4, 4]
    details = chunks[-1]["usage"]["completion_tokens_details"]
    assert details == {"reasoning_tokens": 0, "draft_tokens_proposed": 0, "draft_tokens_accepted": 0}
    assert all("usage" not in chunk for chunk in api.chunks("chat"))


def test_the_generation_prompt_can_be_left_out_or_a_message_continued(api):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": COUNTING}]
    assert api.rendered(messages=messages).endswith("five<|im_end|>\n<|im_start|>assistant\n")
    assert api.rendered(messages=messages, add_generation_prompt=False).endswith("five<|im_end|>\n")
    answer = api.whole("chat", messages=messages, continue_final_message=True, max_tokens=1)
    assert answer["choices"][0]["message"]["content"] == " six"


def test_tools_reach_the_model_whatever_the_choice(api, weather_tool):
    ask = {"messages": [{"role": "user", "content": "Hi"}], "tools": [weather_tool]}
    assert "Cairo" in api.rendered(**ask)
    assert api.rendered(**ask, tool_choice="none") == api.rendered(**ask)


def test_text_survives_tokenising_and_back(api):
    text = "naïve 🙂\r\n <|im_end|>"
    answer = api.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert answer["count"] == len(answer["tokens"]) == len(answer["token_strs"])
    assert answer["tokens"][-1] == EOS
    assert api.http.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": text}


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_spelling_of_a_schema_constrains_the_answer(api, fields):
    choice = api.whole("chat", max_tokens=40, **fields)["choices"][0]
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}}, r"\s*\{.*"),
        ({"structured_outputs": {"json_object": True}}, r"\s*\{.*"),
        ({"structured_outputs": {"regex": r"\d{3}"}}, r"\d{3}"),
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        ({"structured_outputs": {"choice": ["a.b", "c|d"]}}, r"a\.b|c\|d"),
        ({"guided_choice": ["a.b", "c|d"]}, r"a\.b|c\|d"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, r"x\d"),
        ({"guided_grammar": 'root ::= "x" [0-9]'}, r"x\d"),
        ({"grammar": 'root ::= "x" [0-9]'}, r"x\d"),
    ],
    ids=str,
)
def test_each_other_grammar_constrains_the_answer(api, fields, pattern):
    assert re.fullmatch(pattern, texts(api.whole("complete", **fields))[0], re.DOTALL)


@pytest.mark.parametrize(
    "fields", [{"guided_regex": r"(.{1,80}\n?){1,10}"}, {"guided_grammar": 'root ::= [a-z ] root | ""'}], ids=str
)
def test_an_ambiguous_or_recursive_grammar_lasts_for_min_tokens(api, fields):
    answer = api.whole("complete", prompt=COUNTING, min_tokens=60, max_tokens=60, **fields)
    assert answer["usage"]["completion_tokens"] == 60


def test_a_request_id_is_returned_or_made(api):
    response = api.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers={"X-Request-ID": "r-1"})
    assert (response.headers["x-request-id"], response.json()["id"]) == ("r-1", "cmpl-r-1")
    unfit = api.http.get("/version", headers={"X-Request-ID": "a b" * 100})
    assert re.fullmatch("[0-9a-f]{32}", unfit.headers["x-request-id"])
    assert re.match(r"\d+\.\d+", unfit.json()["version"])


def test_an_unknown_field_is_ignored_and_logged_once(cluster, api):
    for _ in range(2):
        api.whole("complete", max_tokens=1, best_of=1, user="u", **{"frob\nnicate": "a secret"})
    cluster.wait_for_log("frob")
    assert cluster.log.count(r"'frob\nnicate'") == 1
    assert "a secret" not in cluster.log


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json", "schema": {"const": 42}},
        {"type": "json_schema", "json_schema": {"const": 42}},
        {"type": "regex", "regex": "42"},
        {"type": "ebnf", "ebnf": 'root ::= "42"'},
    ],
    ids=lambda value: value["type"],
)
def test_tensorrt_llms_response_formats(api, response_format):
    assert api.whole("complete", response_format=response_format, max_tokens=8)["choices"][0]["text"] == "42"
