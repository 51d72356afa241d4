import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from kvbaton.text.detokenizer import TextRules, TextStream
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import StopRules
from support.fuzzing.answers import said


@pytest.fixture(scope="module")
def vocabulary(smol):
    return Vocabulary.load(smol)


def read(vocabulary, tokens, **rules):
    stream, text = TextStream(TextRules(vocabulary, StopRules(**rules))), ""
    for token in tokens:
        text += said(stream.push(token))
        if stream.stopped_by is not None:
            break
    return text + said(stream.flush()), stream.stopped_by


def pieces(*texts):
    return Vocabulary(None, tuple(text.encode() for text in texts), frozenset(), (), ""), range(len(texts))


@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), max_size=30), st.booleans())
def test_text_is_what_the_tokenizer_decodes(vocabulary, tokens, skip):
    expected = vocabulary.tokenizer.decode(tokens, skip_special_tokens=skip)
    assert read(vocabulary, tokens, skip_special_tokens=skip) == (expected, None)


def test_sentencepiece_spaces_and_byte_fallback(tmp_path):
    names = ["<unk>", "</s>", "\u2581", "h", "i", "\u2581h", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({name: i for i, name in enumerate(names)}, [("\u2581", "h")], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": len(names) + 3, "eos_token_id": [1]}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 0}))

    vocabulary = Vocabulary.load(tmp_path)
    assert read(vocabulary, [*tokenizer.encode("hi hi é\n").ids, len(names) + 2]) == ("hi hi é\n", None)
    assert vocabulary.eos_ids == (0, 1)


@given(st.lists(st.text("ab", max_size=3), max_size=8), st.text("ab", min_size=1, max_size=4), st.booleans())
def test_a_stop_string_ends_the_text_however_tokens_cut_it(texts, stop, include):
    before, found, _ = "".join(texts).partition(stop)
    assert read(*pieces(*texts), strings=[stop], include_in_text=include) == (before + found * include, found or None)


def test_only_what_may_begin_a_stop_string_is_held_back():
    vocabulary, tokens = pieces("say E", "N", "T", "!")
    stream = TextStream(TextRules(vocabulary, StopRules(strings=["END"])))
    assert [said(stream.push(token)) for token in tokens] == ["say ", "", "ENT", "!"]


def test_the_earliest_of_two_stop_strings_wins():
    assert read(*pieces("one two three"), strings=["three", "two"]) == ("one ", "two")


def test_stop_strings_wait_for_min_tokens():
    assert read(*pieces("a.", "b", "c.", "d"), strings=["."], min_tokens=2) == ("a.bc", ".")


def test_a_stop_token_is_shown_only_on_request():
    assert read(*pieces("a", "b", "c"), token_ids=[1]) == ("a", 1)
    assert read(*pieces("a", "b", "c"), token_ids=[1], include_in_text=True) == ("ab", 1)


def test_stop_strings_that_nearly_match_take_no_more_steps_than_a_short_one():
    def steps(stops, length):
        vocabulary, _ = pieces("a", "c")
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            text, stopped_by = read(vocabulary, ([0] * 1100 + [1]) * length, strings=stops)
        finally:
            sys.setprofile(None)
        assert (text, stopped_by) == (("a" * 1100 + "c") * length, None)
        return len(calls)

    nearly = ["a" * (512 + i) + "b" + "a" * (511 - i) for i in range(64)]
    assert steps(nearly, 1) < 1.1 * steps(["ab"], 1)
    assert steps(nearly, 4) < 4.1 * steps(nearly, 1)
