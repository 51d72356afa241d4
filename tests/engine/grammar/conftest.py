"""Grammars are tested on both engines: over a real vocabulary, and over single bytes where a test spells a text."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.common_pb2 import Grammar
from kvbaton_engine.grammar.compiler import GrammarCompiler

CLOSING = re.compile(rb'["\]},:]+')


class Bench:
    def __init__(self, name, vocabulary):
        self.name, self.vocabulary = name, vocabulary
        self.compiler = GrammarCompiler(name, vocabulary)
        self.id_of = {text: i for i, text in enumerate(vocabulary.token_bytes)}
        self.closing = np.array([bool(CLOSING.fullmatch(text)) for text in vocabulary.token_bytes])
        self.short = np.array([len(text) == 1 for text in vocabulary.token_bytes])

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
            if (token := self.id_of[bytes([byte])]) not in self.ids(matcher):
                return False
            matcher.advance(token)
        return self.vocabulary.eos_ids[0] in self.ids(matcher)

    def walk(self, compiled, seed, limit=300):
        """Random tokens through the masks, leaning towards an end. None if there was none within `limit`."""
        rng, matcher, tokens = random.Random(seed), compiled.matcher(), []
        for step in range(limit):
            allowed = self.ids(matcher)
            onward = allowed[allowed != self.vocabulary.eos_ids[0]]
            if len(onward) < len(allowed) and (not len(onward) or rng.random() < 0.4):
                return tokens
            luck = rng.random()
            liked = onward[(self.closing if luck < 0.3 + step / limit else self.short)[onward]] if luck < 0.9 else []
            tokens.append(int(rng.choice(liked if len(liked) else onward)))
            matcher.advance(tokens[-1])
        return None

    def text(self, tokens):
        return b"".join(self.vocabulary.token_bytes[token] for token in tokens).decode()


@pytest.fixture(scope="session")
def vocabulary(smol):
    return Vocabulary.load(smol)


@pytest.fixture(scope="session", params=["llguidance", "xgrammar"])
def engine_name(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture(scope="session")
def real(engine_name, vocabulary):
    return Bench(engine_name, vocabulary)


@pytest.fixture(scope="session")
def spelled(engine_name, vocabulary):
    """Every byte; 3 longer tokens; two EOS, of which one is not special; a special token; and 2 padding rows."""
    tokens = (*(bytes([i]) for i in range(256)), b"</think>", b">{", b"k>x", b"<eos>", b"<eot>", b"<sp>", b"", b"")
    return Bench(
        engine_name, replace(vocabulary, token_bytes=tokens, special_ids=frozenset({259, 261}), eos_ids=(259, 260))
    )
