"""Chat Completions, Responses and Messages are three spellings of one request and one answer."""

import json
import secrets

import pytest
from grpc import StatusCode

from kvbaton.config import ClusterConfig
from kvbaton.errors import RequestError
from kvbaton.text.markup.formats import THINK, TOOL_FORMATS
from kvbaton.text.markup.tool_format import EarlierCall
from kvbaton_router.request.planner import Planner
from support.dialects import CHAT, DIALECTS, MESSAGES, RESPONSES, each_dialect, events_in, user
from support.script import Script, updates

CITY = {"type": "object", "properties": {"city": {"enum": ["Tromsø", "Rome"]}}, "required": ["city"]}
TOOLS = [("weather", "Today's weather", CITY | {"additionalProperties": False})]
NAMED = {"type": "function", "name": "weather"}
CALLS = [("weather", json.dumps({"city": city})) for city in ("Tromsø", "Rome")]
ANSWER = (
    "<think>\nTwo cities 🙂.\n</think>\n\nLooking.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
)
# It writes all that it is given, so two requests have the same prompt only if they agree in everything.
SHOWS_ALL = (
    "{# <tool_call> tool_calls <think> #}{{ tools | tojson }} thinking={{ enable_thinking }}"
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}:{{ m.content }}:"
    "{{ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls }}{% endfor %}"
)


@pytest.fixture(scope="module")
def showing(smol, vocabulary):
    return Planner(ClusterConfig(chat_template=SHOWS_ALL, reasoning_parser="think"), smol, vocabulary)


async def job_of(planner, dialect, history, **fields):
    script = Script(planner, updates(planner, "Hi"))
    dialect.read(await script.post(dialect.path, **dialect.body(history, seed=1, **fields)))
    return script.jobs[0]


@each_dialect
@pytest.mark.parametrize("width", [1, 3, 1000])
async def test_a_stream_comes_to_the_whole_answer_however_its_tokens_are_grouped(planner, dialect, width):
    script, body = Script(planner, updates(planner, ANSWER, width)), dialect.body([user("Hi")], tools=TOOLS)
    whole, streamed = [dialect.read(await script.post(dialect.path, **body, stream=on)) for on in (False, True)]
    assert streamed == whole
    assert (whole.reasoning, whole.text, whole.calls) == ("Two cities 🙂.", "Looking.", CALLS)
    assert len(set(streamed.call_ids)) == 2


@pytest.mark.parametrize("name", ["harmony", "gemma4", "qwen_xml", "deepseek_v3", "kimi_k2"])
async def test_a_models_own_format_reads_the_same_through_each_api(smol, vocabulary, name):
    tool_format = TOOL_FORMATS[name]
    planner = Planner(ClusterConfig(tool_parser=name, chat_template="{{ tools }} </think>?"), smol, vocabulary)
    thought = tool_format.thought or THINK
    call = tool_format.write([EarlierCall("weather", {"city": "Tromsø"}, "functions.weather:0")])
    script = Script(planner, updates(planner, f"{thought.start}Hm.{thought.end}{thought.then}{call}"))
    for dialect in DIALECTS:
        answer = dialect.read(await script.post(dialect.path, **dialect.body([user("Hi")], tools=TOOLS, stream=True)))
        assert (answer.reasoning, answer.text, answer.calls, answer.cut_short) == ("Hm.", "", CALLS[:1], False)


async def test_an_answer_that_is_sent_back_gives_the_same_job_through_each_api(showing):
    jobs = []
    for dialect in DIALECTS:
        fields, history = {"system": "Be brief.", "tools": TOOLS, "max_tokens": 9}, [user("Which is warmer?")]
        script = Script(showing, updates(showing, ANSWER))
        answer = dialect.read(await script.post(dialect.path, **dialect.body(history, **fields, stream=True)))
        history += [*answer.history, *dialect.results(dict(zip(answer.call_ids, ["3 °C", "19 °C"], strict=True)))]
        history += [{"role": "system", "content": "Hurry."}, user("Well?")]
        jobs.append(await job_of(showing, dialect, history, **fields, temperature=0.5, top_p=0.9, top_k=7))
    assert jobs[0] == jobs[1] == jobs[2]
    prompt = showing.decode(list(jobs[0].prompt))
    places = [prompt.index(words) for words in ("Be brief.", "Two cities", "Looking.", "19 °C", "Hurry.", "Well?")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("chat", "dialect", "own"),
    [
        ({"reasoning_effort": "none"}, RESPONSES, {"reasoning": {"effort": "none"}}),
        ({"reasoning_effort": "high"}, RESPONSES, {"reasoning": {"effort": "high", "summary": "auto"}}),
        ({"enable_thinking": False}, RESPONSES, {"enable_thinking": False}),
        ({"enable_thinking": False}, MESSAGES, {"thinking": {"type": "disabled"}}),
        ({"thinking_token_budget": 20}, MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 20}}),
        ({"reasoning_effort": "low"}, MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}),
        ({"tool_choice": "required"}, RESPONSES, {"tool_choice": "required"}),
        ({"tool_choice": "required"}, MESSAGES, {"tool_choice": {"type": "any"}}),
        ({"tool_choice": "none"}, RESPONSES, {"tool_choice": "none"}),
        ({"tool_choice": "none"}, MESSAGES, {"tool_choice": {"type": "none"}}),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            MESSAGES,
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            {"tool_choice": "required"},
            RESPONSES,
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [NAMED]}},
        ),
        ({"guided_json": CITY}, RESPONSES, {"text": {"format": {"type": "json_schema", "name": "c", "schema": CITY}}}),
        ({"guided_json": CITY}, MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": CITY}}}),
        ({"response_format": {"type": "json_object"}}, RESPONSES, {"text": {"format": {"type": "json_object"}}}),
        ({"max_tokens": 7}, RESPONSES, {"max_completion_tokens": 7}),
        ({"stop": ["END"]}, MESSAGES, {"stop_sequences": ["END"]}),
    ],
)
async def test_an_apis_own_field_does_what_a_chats_does(showing, chat, dialect, own):
    history = [user("Hi")]
    job = await job_of(showing, dialect, history, tools=TOOLS, **own)
    assert job == await job_of(showing, CHAT, history, tools=TOOLS, **chat)


@pytest.mark.parametrize("dialect", [RESPONSES, MESSAGES])
async def test_a_limit_that_the_context_has_no_room_for_is_lowered(planner, dialect):
    job = await job_of(planner, dialect, [user("Hi")], max_tokens=64000)
    assert len(job.prompt) + job.stop.max_tokens == Script.fleet.max_seq_len


@pytest.mark.parametrize(("dialect", "sign"), [(RESPONSES, "response.in_progress"), (MESSAGES, "ping")])
async def test_a_silent_stream_gets_events_that_change_nothing(planner, monkeypatch, dialect, sign):
    first, *rest = updates(planner, ANSWER, 30)
    body = dialect.body([user("Hi")], tools=TOOLS, stream=True)
    prompt = await Script(planner, [first, *rest]).post(dialect.path, **body)
    monkeypatch.setattr("kvbaton_router.api.http.response.KEEP_ALIVE_S", 0.002)
    slow = await Script(planner, [0.05, first, 0.05, *rest]).post(dialect.path, **body)
    assert slow.text.count(f"event: {sign}") >= prompt.text.count(f"event: {sign}") + 2
    assert dialect.read(slow) == dialect.read(prompt)


@pytest.mark.parametrize(("dialect", "last"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
async def test_a_failure_in_the_middle_of_a_call_never_completes_that_call(planner, dialect, last):
    steps = updates(planner, ANSWER[ANSWER.index("<tool_call>") : ANSWER.index("Troms")])[:-1]
    script = Script(planner, [*steps, RequestError(StatusCode.UNAVAILABLE, "lost")])
    response = await script.post(dialect.path, **dialect.body([user("Hi")], tools=TOOLS, stream=True))
    events = list(events_in(response.text.split("\n")))
    assert (events[-1]["type"], "lost" in json.dumps(events[-1])) == (last, True)
    assert '"name":"weather"' in json.dumps(events[1:-2], separators=",:")
    assert not [event for event in events if event["type"].endswith((".done", "_stop"))]


def test_real_workers_give_one_answer_and_share_one_cache_through_every_api(cluster):
    fields = {"system": "Be brief.", "tools": TOOLS, "temperature": 0.7, "seed": 3, "cache_salt": secrets.token_hex()}
    calls, replies = [], []
    for dialect in DIALECTS:
        history = [user("How warm is Rome?")]
        call = dialect.ask(cluster, history, **fields, force="weather", stream=dialect is not CHAT)
        history += [*call.history, *dialect.results({call.call_ids[0]: "19 °C"})]
        calls.append(call)
        replies.append(dialect.ask(cluster, history, **fields, max_tokens=4))

    assert calls[0].calls[0] in CALLS
    assert calls[0] == calls[1] == calls[2]
    assert replies[0] == replies[1] == replies[2]
    assert calls[0].cached == 0
    assert replies[0].cached >= calls[0].prompt_tokens
    for answer in (*calls[1:], *replies[1:]):
        assert answer.cached == answer.prompt_tokens - 1
    counted = cluster.http.post("/v1/messages/count_tokens", json=MESSAGES.body(history, **fields))
    assert counted.json() == {"input_tokens": replies[0].prompt_tokens}
