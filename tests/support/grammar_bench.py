"""Compiles grammars in the test's own process, and writes texts through their masks."""

import json
import random
import re

import numpy as np

from kvbaton.v1.common_pb2 import Grammar
from kvbaton_engine.grammar.compiler import GrammarCompiler
from kvbaton_engine.grammar.tokens import has

# A walk picks one of these kinds of token, and then a token. Picking among all tokens would write little but words.
KINDS = [rb'["\]}]+,?', rb", ?|[\[{]", rb"[01]", rb"[0-9]", rb"[a-zA-Z]", rb"[@./:>-]", rb"[ -~]", rb"(?s).+"]


class Bench:
    def __init__(self, name, vocabulary):
        self.name, self.vocabulary = name, vocabulary
        self.compiler = GrammarCompiler(name, vocabulary)
        self.id_of = {text: i for i, text in enumerate(vocabulary.token_bytes)}
        self.kinds = [np.array([bool(re.fullmatch(kind, t)) for t in vocabulary.token_bytes]) for kind in KINDS]

    def compile(self, schema=None, **fields):
        if schema is not None:
            fields["json_schema"] = json.dumps(schema)
        return self.compiler.compile(Grammar(**fields))

    @staticmethod
    def ids(matcher):
        return np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little").view(bool))

    def accepts(self, compiled, text):
        """Whether the masks let `text` be written a byte at a time, and then ended."""
        matcher = compiled.matcher()
        for byte in text if isinstance(text, bytes) else text.encode():
            if not has(matcher.allowed(), token := self.id_of[bytes([byte])]):
                return False
            matcher.advance(token)
        return self.vocabulary.eos_ids[0] in self.ids(matcher)

    def walk(self, compiled, seed, limit=300, phrases=()):
        """Random tokens through the masks, leaning towards repeats and an end. None if none came within `limit`.

        Now and then it writes one of the `phrases`, as far as it may.
        """
        rng, matcher, tokens = random.Random(seed), compiled.matcher(), []
        for step in range(limit):
            for byte in rng.choice(phrases).encode() if phrases and rng.random() < 0.2 else b"":
                if not has(matcher.allowed(), token := self.id_of[bytes([byte])]):
                    break
                tokens.append(token)
                matcher.advance(token)
            allowed = self.ids(matcher)
            onward = allowed[~np.isin(allowed, self.vocabulary.eos_ids)]
            if len(onward) < len(allowed) and (not len(onward) or rng.random() < 0.4):
                return tokens
            luck = rng.random()
            if luck < min(0.1 + 2 * step / limit, 0.5) and len(closing := onward[self.kinds[0][onward]]):
                liked = closing
            elif luck < 0.7 or not len(liked := [t for t in tokens[-8:] if has(matcher.allowed(), t)]):
                kinds = rng.sample(self.kinds, len(self.kinds))
                liked = next((found for kind in kinds if len(found := onward[kind[onward]])), onward)
            tokens.append(int(rng.choice(liked)))
            matcher.advance(tokens[-1])
        return None

    def answers(self, schema, count):
        """The texts of the walks that end, out of `count`. Chance alone would not spell the words of a pattern."""
        compiled = self.compile(schema)
        words = re.findall("[a-z]{3,}", " ".join(re.findall(r'"pattern": "(.*?)"', json.dumps(schema))))
        phrases = [*words, *(f'.{word}"' for word in words)]
        walks = (self.walk(compiled, seed, phrases=phrases) for seed in range(count))
        return [self.text(tokens) for tokens in walks if tokens is not None]

    def text(self, tokens):
        return b"".join(self.vocabulary.token_bytes[token] for token in tokens).decode()
