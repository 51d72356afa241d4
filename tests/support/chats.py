"""Takes a chat through a router's planner and parsers, with no workers."""

import json

from kvbaton.config import ClusterConfig
from kvbaton.text.detokenizer import TextRules
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import FINISH_REASON_STOP
from kvbaton.v1.job_pb2 import Token, Update
from kvbaton_router.output.deltas import ChoiceReader
from kvbaton_router.output.parsers import OutputParser
from kvbaton_router.request import ChatRequest, validate
from kvbaton_router.request.planner import Planner

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "It's <in> °C", "parameters": CITY}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Tromsø", "Rome")]
SPELLED_CALLS = [json.dumps(call, ensure_ascii=False) for call in CALLS]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


QUESTION = turn("user", "Is Tromsø warmer than Rome?")
RESULTS = [turn("tool", f"{degrees} °C", tool_call_id=f"call_{i}") for i, degrees in enumerate((3, 19))]
CALLING = turn(
    "assistant",
    None,
    tool_calls=[
        {"id": f"call_{i}", "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
        for i, call in enumerate(CALLS)
    ],
)


class Chats:
    def __init__(self, folder, **config):
        self.vocabulary = Vocabulary.load(folder)
        self.planner = Planner(ClusterConfig(**config), folder, self.vocabulary)

    def plan(self, messages, **fields):
        return self.planner.plan(validate(ChatRequest, {"messages": messages, **fields}), 8192)

    def prompt(self, messages, **fields):
        return list(self.plan(messages, **fields).jobs[0].prompt)

    def text(self, messages, **fields):
        return self.planner.decode(self.prompt(messages, **fields))

    def read(self, plan, output):
        """(reasoning, content, calls) of a model's output. It must be the same a token at a time as all at once."""
        ids = self.planner.prompter.encode(output, add_special_tokens=False)
        assert ids[-1] in plan.jobs[0].stop.token_ids
        whole = self._read(plan, [ids])
        assert self._read(plan, [[i] for i in ids]) == whole
        return whole

    def _read(self, plan, steps):
        parser = OutputParser(plan.call_parser, plan.reasoning)
        reader = ChoiceReader(0, TextRules(self.vocabulary, plan.jobs[0].stop), parser, plan.parallel_tool_calls)
        updates = [Update(tokens=[Token(id=i) for i in step]) for step in steps]
        updates[-1].finish_reason = FINISH_REASON_STOP
        deltas = [reader.read(update) for update in updates]
        pieces = [piece for delta in deltas for piece in delta.calls]
        calls = [
            {
                "name": first.name,
                "arguments": json.loads("".join(p.arguments for p in pieces if p.index == first.index)),
            }
            for first in pieces
            if first.id
        ]
        return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas), calls
