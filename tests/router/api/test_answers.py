"""What the HTTP API makes of updates that no small model gives on demand. The script stands in for the workers."""

import json
import shutil
from datetime import date

import pytest
from grpc import StatusCode
from openai.types.chat import ChatCompletion

from kvbaton.config import ClusterConfig, parse_config
from kvbaton.errors import RequestError
from kvbaton_router.request.planner import Planner
from support.script import Script, updates

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "f"}}]}
ANSWER = (
    "<think>\nTwo cities 🙂.\n</think>\n\nLooking.\n"
    '<tool_call>\n{"name": "f", "arguments": {"city": "Tromsø"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
)


def events(response):
    *data, done = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    assert done == "[DONE]"
    return [json.loads(event) for event in data]


@pytest.mark.parametrize("width", [1, 2, 3, 5, 8, 1000])
async def test_joined_deltas_equal_the_whole_message_however_many_tokens_each_has(planner, width):
    script = Script(planner, updates(planner, ANSWER, width))
    [whole] = (await script.post(**CHAT)).json()["choices"]
    functions = [call["function"] for call in whole["message"]["tool_calls"]]
    assert (whole["message"]["reasoning_content"], whole["message"]["content"]) == ("Two cities 🙂.", "Looking.")
    assert functions == [{"name": "f", "arguments": '{"city": "Tromsø"}'}, {"name": "f", "arguments": "{}"}]

    choices = [event["choices"][0] for event in events(await script.post(**CHAT, stream=True))]
    for field in ("content", "reasoning_content"):
        assert "".join(choice["delta"].get(field, "") for choice in choices) == whole["message"][field]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    for index, function in enumerate(functions):
        for field, value in function.items():
            assert "".join(call["function"].get(field, "") for call in calls if call["index"] == index) == value
    assert len({call["id"] for call in calls if "id" in call}) == 2
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["tool_calls"]


async def test_a_custom_call_has_text_for_its_input_and_the_answer_fits_openais_type(planner):
    text = '<think>Hm</think><tool_call>\n{"name": "sh", "arguments": {"input": "echo \\"é\\""}}\n</tool_call>'
    script = Script(planner, updates(planner, text))
    body = CHAT | {"tools": [{"type": "custom", "custom": {"name": "sh"}}]}
    whole = (await script.post(**body)).json()
    [call] = ChatCompletion.model_validate(whole).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "sh", 'echo "é"')
    assert whole["choices"][0]["message"]["refusal"] is None
    assert 0 < whole["usage"]["completion_tokens_details"]["reasoning_tokens"] < whole["usage"]["completion_tokens"]

    deltas = [event["choices"][0]["delta"] for event in events(await script.post(**body, stream=True))]
    assert "".join(piece["custom"]["input"] for delta in deltas for piece in delta.get("tool_calls", [])) == 'echo "é"'


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
async def test_a_full_queue_is_a_429_even_for_a_stream(planner, prompt):
    script = Script(planner, refusal=RequestError(StatusCode.RESOURCE_EXHAUSTED, "full"))
    response = await script.post("/v1/completions", prompt=prompt, stream=True)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")


@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
@pytest.mark.parametrize(
    ("failure", "status"), [(RequestError(StatusCode.UNAVAILABLE, "lost"), 503), (KeyError(), 500)]
)
async def test_a_later_failure_is_an_error_event_or_a_status(planner, prompt, failure, status):
    script = Script(planner, [updates(planner, "Hello")[0], 0.05, failure])
    whole = await script.post("/v1/completions", prompt=prompt)
    first, *_, last = events(await script.post("/v1/completions", prompt=prompt, stream=True))
    assert first["choices"][0]["text"] == "Hello"
    assert (whole.status_code, whole.json()) == (status, last)


async def test_a_silent_stream_gets_comments(planner, monkeypatch):
    monkeypatch.setattr("kvbaton_router.api.http.response.KEEP_ALIVE_S", 0.01)
    script = Script(planner, [0.1, *updates(planner, "Hello")])
    assert (await script.post(**CHAT, stream=True)).text.startswith(": keep-alive\n\n")
    assert (await script.post(**CHAT)).json()["choices"][0]["message"]["content"] == "Hello"


async def test_no_comment_comes_between_the_pieces_of_a_large_event(planner, monkeypatch):
    monkeypatch.setattr("kvbaton_router.api.http.response.KEEP_ALIVE_S", 0)
    monkeypatch.setattr("kvbaton_router.api.http.response._PIECE_BYTES", 16)
    response = await Script(planner, [0.01, *updates(planner, "Hello there")]).post(**CHAT, stream=True)
    assert ": keep-alive" in response.text
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events(response)) == "Hello there"


async def test_omitted_fields_come_from_the_model_and_a_chat_may_fill_the_context(smol, vocabulary, tmp_path):
    shutil.copyfile(smol / "tokenizer_config.json", tmp_path / "tokenizer_config.json")
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": null}')
    planner = Planner(ClusterConfig(), tmp_path, vocabulary)
    script = Script(planner, updates(planner, ""))
    await script.post(**CHAT, top_k=-1)
    await script.post("/v1/completions", prompt=list(range(600)), truncate_prompt_tokens=-1, max_tokens=12)
    chat, truncated = script.jobs
    assert (chat.sampling.temperature, chat.sampling.top_p, chat.sampling.top_k) == (0.6, 0.9, 0)
    assert len(chat.prompt) + chat.stop.max_tokens == 512
    assert (truncated.prompt, truncated.sampling.top_k) == (list(range(100, 600)), 20)


async def test_the_tokens_that_the_model_suppresses_have_the_lowest_bias_by_default(vocabulary, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"suppress_tokens": [9, 8]}')
    planner = Planner(ClusterConfig(), tmp_path, vocabulary)
    script = Script(planner, updates(planner, ""))
    await script.post("/v1/completions", prompt=[1])
    await script.post("/v1/completions", prompt=[1], logit_bias={"7": 2, "8": 0})
    assert [dict(job.sampling.logit_bias) for job in script.jobs] == [{8: -100, 9: -100}, {7: 2, 8: 0, 9: -100}]


def test_the_fingerprint_follows_the_settings_that_can_change_an_answer(smol, vocabulary):
    def settings(**keys):
        return Planner(parse_config(keys), smol, vocabulary).settings

    drafter = {"decoding_type": "NGram"}
    assert settings() == settings(port=1, speculative_config=drafter)
    assert settings() != settings(chat_template="{{ messages }}")
    assert settings() != settings(speculative_config=drafter | {"use_rejection_sampling": True})
    assert str(date.today().year).encode() in settings(chat_template="{{ strftime_now('%d') }}")
