"""Bad input gets a quick 4xx that names the field, and harms nobody else."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton_router.request import ChatRequest, CompletionRequest, limits
from support.answers import cut_short
from support.cluster import wait_until

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert response.headers["x-request-id"]
    return error


BAD = [
    ("chat", {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content", "image_url"),
    ("chat", {"messages": [{"role": "user", "content": "\ud83d"}]}, "messages", "surrogate"),
    ("chat", {"messages": [{"role": "pirate", "content": "a"}]}, "messages[0].role", "user"),
    ("chat", {"messages": [{"role": "user"}]}, "messages[0]", "content"),
    ("chat", {"messages": ["hello"]}, "messages[0]", "object"),
    ("chat", {"messages": []}, "messages", "at least 1"),
    ("chat", {"messages": [{"role": "assistant"}] * (limits.MESSAGES + 1)}, "messages", str(limits.MESSAGES)),
    ("chat", {"messages": None}, "messages", "required"),
    ("chat", {"temperature": -1}, "temperature", "0"),
    ("chat", {"temperature": "0"}, "temperature", "number"),
    ("chat", {"max_tokens": True}, "max_tokens", "integer"),
    ("chat", {"seed": 2**64}, "seed", "less than"),
    ("chat", {"n": limits.N + 1}, "n", str(limits.N)),
    ("chat", {"top_logprobs": 2}, "top_logprobs", "logprobs"),
    ("chat", {"min_tokens": 5}, "min_tokens", "max_tokens"),
    ("chat", {"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop", str(limits.STOP_STRINGS)),
    ("chat", {"stop": "a" * (limits.STOP_STRING_CHARS + 1)}, "stop[0]", str(limits.STOP_STRING_CHARS)),
    ("chat", {"logit_bias": {"49152": 1}}, "logit_bias", "49152"),
    ("chat", {"logit_bias": {"cat": 1}}, "logit_bias", "cat"),
    ("chat", {"logit_bias": {"5": 101}}, "logit_bias", "100"),
    ("chat", {"stop_token_ids": [-1]}, "stop_token_ids", "-1"),
    ("chat", {"tool_choice": "required"}, "tool_choice", "no tools"),
    ("chat", {"tool_choice": "any", "tools": [TOOL]}, "tool_choice", "required"),
    ("chat", {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "'g'"),
    ("chat", {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].custom.name", "required"),
    ("chat", {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "messages"),
    ("chat", {"chat_template_kwargs": nested(limits.JSON_DEPTH)}, "chat_template_kwargs", "nested"),
    ("chat", {"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt", "be false"),
    ("chat", {"response_format": {"type": "json_schema"}}, "response_format", "schema"),
    ("chat", {"guided_json": {"type": "unicorn"}, "stream": True}, "guided_json", "type"),
    ("chat", {"guided_json": "{"}, "guided_json", "JSON"),
    ("chat", {"guided_json": {"title": "a" * limits.GRAMMAR_BYTES}}, "guided_json", "too large"),
    ("chat", {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "guided_regex"),
    ("chat", {"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern", "not"),
    ("chat", {"modalities": ["audio"]}, "modalities", "not supported"),
    ("chat", {"echo": True}, "echo", "not supported"),
    ("complete", {"prompt": ["a", "b"], "guided_regex": "(", "stream": True}, "guided_regex", ""),
    ("complete", {"prompt": ""}, "prompt", "empty"),
    ("complete", {"prompt": []}, "prompt", "empty"),
    ("complete", {"prompt": [1, "a"]}, "prompt", "token ids"),
    ("complete", {"prompt": [[1], [2**70]]}, "prompt", "vocabulary"),
    ("complete", {"prompt": ["a"] * (limits.PROMPTS + 1)}, "prompt", str(limits.PROMPTS)),
    ("complete", {"prompt": ["a"] * limits.PROMPTS, "n": limits.N}, "n", str(limits.CHOICES)),
    ("complete", {"prompt": ["a"] * limits.PROMPTS, "guided_regex": "a" * 100_000}, "prompt", "too many"),
    ("complete", {"prompt": "a" * (limits.PROMPT_CHARS + 1), "truncate_prompt_tokens": 1}, "prompt", "characters"),
    ("complete", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "positive"),
    ("complete", {"logit_bias": dict.fromkeys(range(limits.LISTED_TOKENS + 1), 1)}, "logit_bias", "at most"),
    ("complete", {"stop_token_ids": [1] * (limits.LISTED_TOKENS + 1)}, "stop_token_ids", "at most"),
    ("complete", {"response_format": {"type": "regex"}}, "response_format", "needs regex"),
    ("complete", {"regex": "a"}, "regex", "not supported"),
    ("complete", {"best_of": 2}, "best_of", "set it to 1"),
    ("complete", {"suffix": "a"}, "suffix", "not supported"),
    ("complete", {"use_beam_search": True}, "use_beam_search", "not supported"),
    ("complete", {"tools": [TOOL]}, "tools", "not supported"),
]


@pytest.mark.parametrize(("endpoint", "fields", "param", "words"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_value_is_refused_by_name(api, endpoint, fields, param, words):
    error = error_of(api.post(endpoint, **fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(api, body):
    assert "the body" in error_of(api.http.post("/v1/completions", content=body))["message"]


def test_a_body_saved_on_windows_reads_like_any_other(api):
    body = '\ufeff{\r\n"prompt": "a",\r\n"max_tokens": 1\r\n}\r\n'.encode()
    assert api.http.post("/v1/completions", content=body).status_code == 200


def test_a_body_over_the_limit_is_refused_with_or_without_a_length(api):
    piece = b" " * (1 << 20)
    for content in (piece * 17, (piece for _ in range(17))):
        assert str(limits.BODY_BYTES) in error_of(api.http.post("/v1/completions", content=content), 413)["message"]


def test_a_wrong_path_or_method_gets_the_same_shape(api):
    assert "/v1/embeddings" in error_of(api.http.post("/v1/embeddings"), 404)["message"]
    error_of(wrong := api.http.get("/v1/completions"), 405)
    assert wrong.headers["allow"] == "POST"


def test_a_last_slash_is_forgiven(api):
    assert api.http.post("/tokenize/", json={"prompt": "a"}, follow_redirects=True).status_code == 200


def test_a_context_overflow_gives_both_numbers(cluster, api):
    context = cluster.worker("gen-0")["max_seq_len"]
    for fields, total in [
        ({"prompt": [5] * context, "max_tokens": None}, context + 1),
        ({"prompt": [5] * 3, "max_tokens": 2**40}, 2**40 + 3),
        ({"prompt": "word " * 1_000_000}, "at least"),
    ]:
        error = error_of(api.post("complete", **fields))
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith(f"This model's maximum context length is {context} tokens.")
        assert str(total) in error["message"]


def test_a_token_outside_the_vocabulary_harms_no_other_request(api):
    alone = api.whole("complete", max_tokens=8)["choices"]
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(api.whole, "complete", max_tokens=8)
        error_of(api.post("complete", prompt=[5, 49152]))
        error_of(api.http.post("/detokenize", json={"tokens": [49152]}))
        assert beside.result()["choices"] == alone


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", ["a", "b"]], ids=["one", "several"])
def test_a_hang_up_frees_the_work(cluster, stream, prompt):
    body = json.dumps({"prompt": prompt, "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    with cut_short(cluster, 4000), socket.create_connection(("127.0.0.1", cluster.http.base_url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: cluster.worker("gen-0")["requests_running"], "decoding to begin")


KEYWORDS = (
    "type text function name role content user assistant tool tool_calls arguments parameters properties required "
    "json_schema json_object schema json regex choice grammar object $ref # 5 <|im_end|> \ud800"
)
WORDS = st.sampled_from(KEYWORDS.split())
SCALARS = st.none() | st.booleans() | st.integers(-2, 3) | st.integers() | st.floats() | WORDS | st.text(max_size=6)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3), max_leaves=6
)
CALL = st.fixed_dictionaries({"function": st.fixed_dictionaries({"name": WORDS, "arguments": VALUES})})
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool"])}, optional={"content": VALUES, "tool_calls": st.lists(CALL)}
)
FUNCTION = st.fixed_dictionaries({"name": WORDS, "parameters": st.dictionaries(WORDS, VALUES, max_size=3)})
NAMES = sorted({*ChatRequest.model_fields, *CompletionRequest.model_fields, "tokens", "best_of"} - {"max_tokens"})
FIELDS = st.one_of(
    st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=1, max_size=2),
    st.fixed_dictionaries({"messages": st.lists(MESSAGE, max_size=2)}),
    st.builds(lambda function: {"tools": [{"function": function}], "tool_choice": "required"}, FUNCTION),
)


@settings(max_examples=400)
@given(path=st.sampled_from(["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]), fields=FIELDS)
def test_no_input_gets_a_500(api, path, fields):
    start = {"prompt": "a"} if path == "/v1/completions" else {"messages": [{"role": "user", "content": "a"}]}
    body = start | fields | {"max_tokens": 1}
    if isinstance(body.get("max_completion_tokens"), int | float):
        del body["max_completion_tokens"]  # a valid one could take minutes
    response = api.http.post(path, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), response.text
    assert '"server_error"' not in response.text
