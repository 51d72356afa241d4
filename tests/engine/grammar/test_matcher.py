import importlib.metadata
import json
import random

import numpy as np
import pytest

from kvbaton.errors import RequestError
from kvbaton.setup_error import SetupError
from kvbaton_engine.grammar.compiler import fingerprint

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "number"}}, "required": ["a", "b"]}
THINK_END, OVERSHOOTS, EOS, SPECIAL, PADDING = 256, {257, 258}, {259, 260}, 261, {262, 263}


def after(compiled, tokens):
    matcher = compiled.matcher()
    for token in tokens:
        matcher.advance(token)
    return matcher


def test_a_resume_gives_the_same_masks(real):
    compiled = real.compile(SCHEMA, start_after="</think>")
    thought = real.vocabulary.tokenizer.encode("Hm </th, so.</think>\n").ids
    answer = real.walk(real.compile(SCHEMA), seed=0)
    tokens, stepping = thought + answer, compiled.matcher()
    for count, token in enumerate(tokens):
        assert np.array_equal(stepping.allowed(), after(compiled, tokens[:count]).allowed())
        stepping.advance(token)
    assert list(real.ids(stepping)) == list(real.vocabulary.eos_ids)
    assert json.loads(real.text(tokens).partition("</think>")[2]).keys() == {"a", "b"}


def test_a_long_replay_needs_no_masks_on_the_way(spelled):
    text = [*random.Random(0).choices(b"ab", k=5_000), *b"a" * 301]
    assert set(spelled.ids(after(spelled.compile(regex="[ab]*a[ab]{300}"), text))) >= EOS


def test_a_mask_does_not_depend_on_what_other_matchers_did(real):
    regex = r"(.{1,80}\n?){1,10}"
    used = real.compile(regex=regex)
    tokens = real.vocabulary.tokenizer.encode(" and so on" * 10).ids
    for seed in range(3):
        real.walk(used, seed, limit=20)
    assert np.array_equal(after(used, tokens).allowed(), after(real.compile(regex=regex), tokens).allowed())


@pytest.mark.parametrize("chars", ["[^,]", "[a-z\u4e00-\u9fff]", r"[\s\S]"])
def test_masks_are_right_under_a_long_count(real, chars):
    counted, endless = real.compile(regex=chars + "{1,255}"), real.compile(regex=chars + "+")
    text = [real.id_of[b"a"]] * 3
    assert np.array_equal(after(counted, text).allowed(), after(endless, text).allowed())


def test_only_text_is_allowed_inside_and_only_eos_at_the_end(spelled):
    matcher = spelled.compile(regex="[^!]*!").matcher()
    assert len(matcher.allowed()) == 9 and matcher.allowed() is matcher.allowed()
    assert max(spelled.ids(matcher)) == 258
    matcher.advance(ord("!"))
    assert set(spelled.ids(matcher)) == EOS


@pytest.mark.parametrize("token", [ord("b"), SPECIAL, *EOS, *PADDING, -1, 264])
def test_a_forbidden_token_raises_and_harms_no_other_matcher(spelled, token):
    compiled = spelled.compile(regex="a?")
    with pytest.raises(RequestError, match="does not allow"):
        compiled.matcher().advance(token)
    assert spelled.accepts(compiled, "a")


def test_a_fork_goes_its_own_way(spelled):
    matcher = after(spelled.compile(regex="a(bx|cy)"), b"a")
    fork = matcher.fork()
    fork.advance(ord("b"))
    matcher.advance(ord("c"))
    assert (list(spelled.ids(fork)), list(spelled.ids(matcher))) == ([ord("x")], [ord("y")])


def test_text_is_free_until_the_marker_but_cannot_end_or_break_what_follows(spelled):
    compiled = spelled.compile(regex="x", start_after="</think>")
    everything = set(range(264))
    assert set(spelled.ids(compiled.matcher())) == everything - EOS
    assert set(spelled.ids(after(compiled, b"</thin"))) == everything - EOS
    assert set(spelled.ids(after(compiled, b"</think"))) == everything - EOS - {257}
    for thought in (
        [THINK_END],
        b"a<</think>",
        [*b"</thi", THINK_END],
        [*OVERSHOOTS, *b"</think>"],
        [*b"</th", SPECIAL, *b"ink>"],
    ):
        assert list(spelled.ids(after(compiled, thought))) == [ord("x")]
    assert set(spelled.ids(after(compiled, [*b"</thin", 258]))) == EOS


def test_a_little_whitespace_may_part_the_marker_from_json(spelled):
    compiled = spelled.compile({"type": "null"}, start_after="</think>")
    assert spelled.accepts(compiled, "</think>null") and spelled.accepts(compiled, "</think>\n\nnull")
    assert not spelled.accepts(compiled, "</think>" + " " * 5 + "null")


def test_a_missing_engine_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: importlib.metadata.distribution("absent"))
    with pytest.raises(SetupError, match=r"kvbaton\[xgrammar\]"):
        fingerprint("xgrammar")
