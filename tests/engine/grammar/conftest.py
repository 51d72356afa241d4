"""Grammars are tested on both engines: over a real vocabulary, and over single bytes where a test spells a text."""

from dataclasses import replace

import pytest

from kvbaton.text.vocabulary import Vocabulary
from support.grammar_bench import Bench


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
