"""The readers of what a model writes, and of what a server streams."""

import json
import random
from collections import Counter
from itertools import pairwise, product

from kvbaton.bench.stream import TimedResponse
from kvbaton.text.detokenizer import TextRules, TextStream
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import StopRules
from kvbaton_router.output.parsers import (
    TOOL_FORMATS,
    CallArguments,
    CallStart,
    Content,
    OutputParser,
    Reasoning,
    Thought,
    parse_forced,
)
from support.fuzzing.target import target

CALL = '{"name": "f", "arguments": {"a": ["\\"}", 1]}, "id": "1"}'
CALL_PARSERS = [None, parse_forced, *(each.parse for each in TOOL_FORMATS.values())]


def cut(whole):
    """In parts, at places that the whole decides."""
    rng = random.Random(whole)
    cuts = sorted({0, len(whole), *rng.choices(range(len(whole) + 1), k=len(whole) // rng.randint(1, 6))})
    return [whole[start:end] for start, end in pairwise(cuts)]


def parse(parts, call_parser=None, reasoning=None):
    """The joined pieces: (thought, content, [(name, arguments)])."""
    parser = OutputParser(call_parser, reasoning)
    thought, content, calls = "", "", []
    for piece in [piece for part in parts for piece in parser.feed(part)] + parser.finish():
        match piece:
            case CallStart(index, name):
                assert index == len(calls)
                calls.append((name, ""))
                continue
            case CallArguments(index, text):
                assert index == len(calls) - 1
                calls[index] = (calls[index][0], calls[index][1] + text)
            case Thought(text):
                thought += text
            case Content(text):
                content += text
        assert text
    return thought, content, calls


@target(
    f"<think>\nHm</think>\nSo <tool_call>\n{CALL}\n</tool_call> and",
    '<|python_tag|>{"type": "function", "name": "f", "parameters": "{}"}; {"name": "g", "parameters": {}} done',
    f"[{CALL}, {CALL}]",
    *(f"So {each.write([CALL, CALL])} and" for each in TOOL_FORMATS.values()),
)
def model_output(data):
    """However the text is cut it parses the same, and without a call nothing but a thought's tags is left out."""
    text = data[:400].decode(errors="replace")
    for call_parser, reasoning in product(CALL_PARSERS, [None, *Reasoning]):
        thought, content, calls = whole = parse([text], call_parser, reasoning)
        assert parse(cut(text), call_parser, reasoning) == whole
        json.dumps(whole, ensure_ascii=False).encode()
        if not calls:
            assert content == text or reasoning is not None
            lost = Counter("".join(text.split())) - Counter(thought + content)
            assert lost <= Counter("<think></think>")


@target("aab,ab,é中\nxaaéé中aab", "abab,bb\nabaabababb", words=[b"\xe4", b"\xb8\xad"])
def stop_strings(data):
    """The first line lists them, and the rest is the output. What is shown is what a search of all the text finds."""
    listed, _, output = data[:400].partition(b"\n")
    stops = list(filter(None, listed.decode(errors="replace").split(",")))
    tokens, min_tokens = cut(output), len(data) % 4
    vocabulary = Vocabulary(None, tuple(tokens), frozenset(), (), "")
    stream = TextStream(TextRules(vocabulary, StopRules(strings=stops, min_tokens=min_tokens)))
    plain = TextStream(TextRules(vocabulary, StopRules()))
    shown = text = ""
    for token in range(len(tokens)):
        seen, text, shown = len(text), text + plain.push(token), shown + stream.push(token)
        found = [(at, len(stop)) for stop in stops if (at := text.find(stop, max(0, seen + 1 - len(stop)))) >= 0]
        if found and token + 1 >= min_tokens:
            start, length = min(found)
            assert (shown, stream.stopped_by) == (text[:start], text[start : start + length])
            return
        held = max((n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
        assert (shown, stream.stopped_by) == (text[: len(text) - held], None)
    assert shown + stream.flush() == text + plain.flush()


@target(
    {"choices": [{"delta": {"role": "assistant", "content": "a"}, "text": "", "finish_reason": "stop"}]},
    {"usage": {"prompt_tokens": 1, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}}},
    {"error": {"message": "no"}},
    "[DONE]",
)
def streamed_event(data):
    """`kvbaton bench` counts another server's event, or fails that one answer with a line that can be printed."""
    answer = TimedResponse(due=0, sent=0, max_tokens=1)
    answer.read(b"data: " + data, now=1)
    assert answer.failure.isprintable()
