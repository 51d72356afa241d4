"""What is sent, and what is made of the streams that come back. Times here are made up."""

import json
import statistics
from dataclasses import replace
from itertools import pairwise

import pytest

from kvbaton.bench.figures import Limits, Result, sustained_rate
from kvbaton.bench.load import Load
from kvbaton.bench.stream import TimedResponse
from kvbaton.bench.workload import Lengths, Workload
from kvbaton.text.prompt_file import Prompt

MIXED = Workload(Lengths(10, 20), Lengths(500, 500), 0.3, Lengths(1, 64), requests=40, seed=1, allow_cache=False)
LIMITS = Limits(ttft_ms=2000, tpot_ms=1000, pause_ms=1500, share=0.9)
USAGE = {"prompt_tokens": 7, "completion_tokens": 3}


def shapes(questions):
    return [(len(question.messages[0][1].split()), question.max_tokens) for question in questions]


def test_a_seed_fixes_the_lengths_but_no_prompt_is_sent_twice():
    first, second = MIXED.questions(), MIXED.questions()
    assert shapes(first) == shapes(second) != shapes(replace(MIXED, seed=2).questions())
    assert sum(words == 500 for words, _ in shapes(first)) == 12
    assert all(words == 500 or 10 <= words <= 20 for words, _ in shapes(first))
    assert len({tuple(question.messages[0][1].split()[:8]) for question in first + second}) == 80
    cached = replace(MIXED, allow_cache=True)
    assert cached.questions() == cached.questions()
    assert shapes(cached.questions()) == shapes(first)


def test_a_files_prompts_are_used_evenly_with_a_tag_before_all_else():
    prompts = [Prompt((("system", "s"), ("user", text))) for text in "ab"]
    workload = replace(MIXED, prompts=prompts, long_share=0, requests=6)
    sent = [question.messages for question in workload.questions()]
    assert sorted(messages[1][1] for messages in sent) == list("aaabbb")
    assert len({messages[0][1] for messages in sent}) == 6
    assert all(messages[0][1].endswith("] s") for messages in sent)
    assert {q.messages for q in replace(workload, allow_cache=True).questions()} == {p.messages for p in prompts}


def test_send_times_are_poisson_at_the_rate_and_the_same_for_a_seed():
    workload = replace(MIXED, requests=5000)
    times = workload.send_times(4)
    gaps = [b - a for a, b in pairwise(times)]
    assert statistics.mean(gaps) == pytest.approx(0.25, rel=0.01)
    assert statistics.stdev(gaps) == pytest.approx(0.25, rel=0.05)  # as only an exponential's is
    assert workload.send_times(8) == pytest.approx([time / 2 for time in times])


def chat(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def text(piece, finish=None):
    return {"choices": [{"index": 0, "text": piece, "finish_reason": finish}]}


def answer(*timed, due=0.0):
    made = TimedResponse(due, due, max_tokens=3, ended=timed[-1][0])
    for now, event in timed:
        made.read(event if isinstance(event, bytes) else b"data: %b\r\n" % json.dumps(event).encode(), now)
    return made


COUNTS = (9, {"choices": [], "usage": USAGE})
STREAMS = {  # three tokens each: the first at 2 and the last at 4
    "role first, finish with the last token": (
        [(1, chat(role="assistant", content="")), (2, chat(content="a")), (3, chat(content="b"))],
        [(4, chat("length", content="c")), COUNTS],
        [1, 1],
    ),
    "role first, finish by itself": (
        [(1, chat(role="assistant", content=None)), (2, chat(content="a")), (3, chat(content="b"))],
        [(4, chat(content="c")), (4, chat("length")), COUNTS],
        [1, 1],
    ),
    "two tokens in a chunk": (
        [(1, b": keep-alive\n"), (2, chat(role="assistant", content="a"))],
        [(4, chat("length", content="bc")), COUNTS],
        [2],
    ),
    "reasoning, and tokens with no text": (
        [(2, chat(reasoning_content="a")), (3, chat(content=""))],
        [(4, chat("length")), COUNTS],
        [1],
    ),
    "completions, with usage in the finish": (
        [(2, text("a")), (3, text("b"))],
        [(4, text("c")), (4, text("", "length") | {"usage": USAGE})],
        [1, 1],
    ),
    "no usage, and no space after the colon": (
        [(2, b'data:{"choices":[{"text":"a"}]}\n'), (3, text("b"))],
        [(4, text("c", "length"))],
        [1, 1],
    ),
}


@pytest.mark.parametrize("dialect", STREAMS)
def test_each_servers_way_of_streaming_gives_the_same_figures(dialect):
    start, end, gaps = STREAMS[dialect]
    made = answer(*start, *end, (9, b"data: [DONE]\n"), due=0.5)
    assert (made.failure, made.tokens, made.first_token, made.per_token) == ("", 3, 1.5, 1)
    assert (made.gaps, made.longest_pause, made.latency) == (gaps, max(gaps), 3.5)


def test_one_token_with_no_text_has_a_first_token_and_no_pace():
    made = answer((2, chat("length", role="assistant", content="")), (3, {"usage": {"completion_tokens": 1}}))
    assert (made.first_token, made.per_token, made.longest_pause) == (2, None, None)


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"error": {"message": "no\nroom\x1b"}}, "error in the stream: no room"),
        (b'error: {"code": 500, "message": "no room"}', "error in the stream: no room"),
        (chat("abort"), "the answer ended with the finish_reason abort"),
        (b"data: <html>", "an event is not one of OpenAI's: <html>"),
        ([1], "an event is not one of OpenAI's: [1]"),
    ],
)
def test_a_failure_in_a_stream_is_named(event, cause):
    assert answer((1, chat(content="a")), (2, event), (2, b"data: [DONE]")).failure == cause


def paced(*times):
    return answer(*((now, text("a")) for now in times[:-1]), (times[-1], text("a", "length")))


def test_goodput_counts_requests_within_all_three_limits():
    late, slow, paused = paced(2.1, 2.2), paced(1, 2.2, 3.4), paced(1, 1.1, 1.2, 3)
    failed = [
        TimedResponse(0, 0, 3, ended=10, failure=cause)
        for cause in ("HTTP 400: 9 > 8", "HTTP 429: ", "HTTP 400: 12 > 8")
    ]
    figures = Result(Load(rate=1), [paced(2, 3), paced(1), late, slow, paused, *failed], LIMITS).figures
    assert (figures["share_within_limits"], figures["goodput_per_s"], figures["requests_per_s"]) == (0.25, 0.2, 0.5)
    assert (figures["output_tokens_per_s"], figures["prompt_tokens_per_s"]) == (1.2, None)
    assert (figures["ttft_ms"]["p50"], figures["ttft_ms"]["max"]) == (1000, 2100)
    assert figures["failures"] == [{"count": 2, "cause": "HTTP 400: 9 > 8"}, {"count": 1, "cause": "HTTP 429: "}]


def test_a_rate_is_not_sustained_if_a_lower_one_was_not():
    results = [Result(Load(rate=rate), [paced(first)], LIMITS) for rate, first in [(4, 1), (1, 1), (2, 1), (3, 5)]]
    assert sustained_rate(results) == 2
    assert sustained_rate(results[-1:]) is None
