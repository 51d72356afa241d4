"""A text that is tokenised in windows gets the tokens that it would get whole."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from kvbaton.errors import InvalidRequest
from kvbaton_router.request import windows
from support.heavy import EMOJI, cjk

PROSE = Path(__file__).parents[3].joinpath("LICENSE").read_text()
BITS = [
    "a",
    "ab",
    " ",
    "\n",
    " \n",
    "=",
    "7",
    "1234",
    "'s",
    "e\u0301",
    cjk(7),
    EMOJI,
    "<|im_end|>",
    "word ",
    PROSE[900:990],
]
WINDOW, OVERLAP = 4096, 512
TEXTS = st.lists(st.tuples(st.sampled_from(BITS), st.integers(1, 8) | st.integers(1, 1200)), min_size=12, max_size=24)


def trained(normalizer, pre_tokenizer, alphabet=()):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    specials = ["<unk>", "<s>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=specials, initial_alphabet=alphabet, max_token_length=24, show_progress=False
    )
    tokenizer.train_from_iterator([*PROSE.splitlines(True), *[bit * 16 for bit in BITS if bit != EMOJI] * 9], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <unk>", special_tokens=[("<s>", 1), ("<unk>", 0)])
    return tokenizer


@pytest.fixture(scope="module", params=["SmolLM2", "digits in threes", "one word, after a space"])
def tokenizer(request, smol):
    if request.param == "SmolLM2":
        return Tokenizer.from_file(str(smol / "tokenizer.json"))
    if request.param == "digits in threes":
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|[^\s\p{L}\p{N}]+|\s*\n+|\s+(?!\S)|\s+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return trained(normalizers.NFC(), pre_tokenizers.Sequence([words, as_bytes]), as_bytes.alphabet())
    return trained(normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]), None)


def in_windows(tokenizer, text, add_special_tokens=False):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "WINDOW_CHARS", WINDOW)
        patch.setattr(windows, "OVERLAP_CHARS", OVERLAP)
        return [i for ids in windows.encode_in_windows(tokenizer, text, add_special_tokens, "prompt") for i in ids]


@given(TEXTS, st.booleans())
def test_any_mix_of_runs(tokenizer, runs, add_special_tokens):
    text = "".join((bit * count)[:1200] for bit, count in runs)
    whole = tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
    assert in_windows(tokenizer, text, add_special_tokens) == whole


@pytest.mark.parametrize("bit", BITS, ids=range(len(BITS)))
def test_a_run_that_is_longer_than_a_window(tokenizer, bit):
    text = f"So {bit * (3 * WINDOW // len(bit))} it ends."
    assert in_windows(tokenizer, text) == tokenizer.encode(text, add_special_tokens=False).ids


def test_a_text_whose_windows_never_agree_is_refused():
    tokenizer = Tokenizer(models.BPE({"b": 0}, []))
    tokenizer.normalizer = normalizers.Replace(Regex("x.*"), "")  # so one letter decides how all the rest reads
    with pytest.raises(InvalidRequest, match="cannot be cut"):
        in_windows(tokenizer, "x" + "b" * 2 * WINDOW)
