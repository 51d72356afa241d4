"""The readers of what a model writes, and of what a server streams."""

import json
import random
from itertools import pairwise

from kvbaton.bench.stream import TimedResponse
from kvbaton.text.detokenizer import TextRules, TextStream
from kvbaton.text.markup.formats import THOUGHT_FORMATS, TOOL_FORMATS
from kvbaton.text.markup.parser import OutputParser
from kvbaton.text.markup.pieces import CallArguments, CallStart, Content, Thought
from kvbaton.text.markup.tool_format import EarlierCall
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import Markup, StopRules
from support.fuzzing.target import target

TOOL = Tool("f", {"properties": {"a": {"type": "array"}, "b": {"type": ["string", "null"]}}})
CALL = EarlierCall("f", {"a": ['"}', 1], "b": "x"}, "functions.f:0")


def cut(whole):
    """In parts, at places that the whole decides."""
    rng = random.Random(whole)
    cuts = sorted({0, len(whole), *rng.choices(range(len(whole) + 1), k=len(whole) // rng.randint(1, 6))})
    return [whole[start:end] for start, end in pairwise(cuts)]


def parse(parts, tools=(TOOL,), cut_short=False, **markup):
    """The joined pieces: (thought, content, [(name, arguments)])."""
    by_name = {tool.name: tool for tool in tools}
    parser = OutputParser(Markup(tools=by_name, **markup), by_name)
    thought, content, calls = "", "", []
    for piece in [piece for part in parts for piece in parser.feed(part)] + parser.finish(cut_short):
        match piece:
            case CallStart(name):
                calls.append((name, ""))
                continue
            case CallArguments(text):
                calls[-1] = (calls[-1][0], calls[-1][1] + text)
            case Thought(text):
                thought += text
            case Content(text):
                content += text
        assert text
    return thought, content, calls


def said(pieces):
    return "".join(piece.text for piece in pieces)


@target(
    *(f"{each.start}Hm{each.end}{each.then}So" for each in THOUGHT_FORMATS.values()),
    *(f"<think>\nHm</think>So {each.write([CALL, CALL])} and" for each in TOOL_FORMATS.values()),
)
def model_output(data):
    """Any text parses the same however it is cut, and text with no markup is all content."""
    text, rng = data[:400].decode(errors="replace"), random.Random(data)
    for name, tool_format in TOOL_FORMATS.items():
        flags = {flag: rng.random() < 0.2 for flag in ("in_thought", "continued", "constrained", "exact", "cut_short")}
        markup = {"tool_format": name, "thought_format": rng.choice(["", *THOUGHT_FORMATS]), **flags}
        whole = parse([text], **markup)
        assert parse(cut(text), **markup) == whole
        json.dumps(whole, ensure_ascii=False).encode()
        if not any(tag in text for tag in (*tool_format.tags, *tool_format.untagged_openings("f"), " to=functions.")):
            assert parse([text], tool_format=name) == ("", text, [])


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
        seen, text, shown = len(text), text + said(plain.push(token)), shown + said(stream.push(token))
        found = [(at, len(stop)) for stop in stops if (at := text.find(stop, max(0, seen + 1 - len(stop)))) >= 0]
        if found and token + 1 >= min_tokens:
            start, length = min(found)
            assert (shown, stream.stopped_by) == (text[:start], text[start : start + length])
            return
        held = max((n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0)
        assert (shown, stream.stopped_by) == (text[: len(text) - held], None)
    assert shown + said(stream.flush()) == text + said(plain.flush())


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
