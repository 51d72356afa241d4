"""Takes a chat through a router's planner and parsers, with no workers."""

import json
import random
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvbaton.config import ClusterConfig
from kvbaton.text.detokenizer import TextRules
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvbaton.v1.job_pb2 import Token, Update
from kvbaton_engine.grammar.compiler import GrammarCompiler
from kvbaton_engine.grammar.tokens import flags, has
from kvbaton_router.output.deltas import ChoiceReader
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


def save_spelling_tokenizer(folder, template, special=(), plain=()):
    """A token for each byte and each tag. Only generation_config.json names <end>, and the model lacks <image>."""
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_tokens(list(plain))
    tokenizer.add_special_tokens(["<eos>", "<turn>", "<end>", *special, "<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = [tokenizer.token_to_id(name) for name in ("<eos>", "<end>", "<|call|>")]
    files = {
        "config": {"model_type": "granite", "vocab_size": tokenizer.token_to_id("<image>")},
        "generation_config": {"eos_token_id": [end for end in ends if end]},
        "tokenizer_config": {"eos_token": "<eos>", "chat_template": template},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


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

    def ids(self, output):
        return self.planner.prompter.encode(output, add_special_tokens=False)

    def matcher(self, plan):
        return self._compiler.compile(plan.jobs[0].grammar).matcher()

    def allows(self, plan, output):
        """Whether the plan's grammar lets the model write this, which ends with an end token."""
        matcher, (*ids, end) = self.matcher(plan), self.ids(output)
        for token in ids:
            if not has(matcher.allowed(), token):
                return False
            matcher.advance(token)
        return has(matcher.allowed(), end)

    def walks(self, plan, count, most=700):
        """Random answers that the grammar allows, as token ids. They lean towards tags and closing punctuation."""
        start, spellings = self.matcher(plan), self.vocabulary.token_bytes
        liked = np.array([len(text) > 1 or text in b'"]}),\n' for text in spellings])
        for seed in range(count):
            rng, matcher, ids = random.Random(seed), start.fork(), []
            while len(ids) < most:
                allowed = np.flatnonzero(flags(matcher.allowed()))
                closing = allowed[liked[allowed]] if rng.random() < 0.5 else []
                ids.append(token := int(rng.choice(closing if len(closing) else allowed)))
                if token in self.vocabulary.eos_ids:
                    yield ids
                    break
                matcher.advance(token)
                if len(allowed) > 256 and rng.random() < 0.3:  # free text, which may end with a tag that is spelled out
                    ids += self._spell(matcher, "</parameter>")

    def read(self, plan, output):
        """(reasoning, content, calls) of a model's output. It must be the same a token at a time as all at once."""
        ids = self.ids(output) if isinstance(output, str) else output
        assert ids[-1] in plan.jobs[0].stop.token_ids
        if isinstance(output, str) and plan.jobs[0].HasField("grammar"):
            assert self.allows(plan, output)
        whole = joined(self.deltas(plan, [ids]))
        assert joined(self.deltas(plan, [[i] for i in ids])) == whole
        return *whole[:2], [{"name": name, "arguments": json.loads(arguments)} for name, arguments in whole[2]]

    def deltas(self, plan, steps, cut_short=False):
        reader = ChoiceReader(0, TextRules(self.vocabulary, plan.jobs[0].stop, plan.tools), plan.custom_tools)
        updates = [Update(tokens=[Token(id=i) for i in step]) for step in steps]
        updates[-1].finish_reason = FINISH_REASON_LENGTH if cut_short else FINISH_REASON_STOP
        return [reader.read(update) for update in updates]

    @cached_property
    def _compiler(self):
        return GrammarCompiler("llguidance", self.vocabulary)

    def _spell(self, matcher, text):
        for token in self.ids(text):
            if not has(matcher.allowed(), token):
                return
            matcher.advance(token)
            yield token


def joined(deltas):
    """(reasoning, content, [(name, arguments)])."""
    pieces = [piece for delta in deltas for piece in delta.calls]
    calls = [
        (first.name, "".join(p.arguments for p in pieces if p.index == first.index)) for first in pieces if first.id
    ]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas), calls
