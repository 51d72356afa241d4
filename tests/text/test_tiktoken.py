"""A model that has only tiktoken's list of tokens, as Kimi does, gets the ids that tiktoken gives."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken

from kvbaton.setup_error import SetupError
from kvbaton.text import byte_level
from kvbaton.text.tiktoken import WORDS
from kvbaton.text.vocabulary import Vocabulary
from support.tiny_tokenizer import SPECIAL, VOCAB_SIZE

PARTS = [
    "the",
    "License",
    "WORK",
    "'s",
    "'LL",
    " ",
    "  ",
    "\n",
    "\r\n",
    "1234",
    "/",
    "é",
    "e\u0301",
    "漢字",
    "か",
    "🙂",
]
PARTS += ["abab", "dada", "a", "b", '": ', "<|im_end|>", "<think>"]


@pytest.fixture
def kimi(tiny, tmp_path):
    """The folder, and each token's rank."""
    ids = json.loads((tiny / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [byte_level.to_bytes(piece) for piece in sorted(ids, key=ids.get)[len(SPECIAL) :]]
    lines = [f"{b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]
    (tmp_path / "tiktoken.model").write_text("\r\n".join([*lines, "", ""]), encoding="utf-8-sig")
    added = {
        len(tokens) + 2: {"content": "<|im_end|>", "special": True},
        len(tokens) + 9: {"content": "<think>", "special": False},
    }
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "vocab_size": VOCAB_SIZE}))
    return tmp_path, {token: rank for rank, token in enumerate(tokens)}


def test_ids_and_bytes_are_tiktokens(kimi):
    folder, ranks = kimi
    vocabulary, added = Vocabulary.load(folder), {"<|im_end|>": len(ranks) + 2, "<think>": len(ranks) + 9}
    reference = tiktoken.Encoding("kimi", pat_str=WORDS, mergeable_ranks=ranks, special_tokens=added)
    assert vocabulary.eos_ids == (added["<|im_end|>"],)
    assert added["<think>"] not in vocabulary.special_ids

    chance = random.Random(0)
    for _ in range(300):
        text = "".join(chance.choices(PARTS, k=chance.randint(1, 12)))
        ids = vocabulary.tokenizer.encode(text).ids
        assert ids == reference.encode(text, allowed_special="all"), text
        assert b"".join(vocabulary.token_bytes[i] for i in ids) == text.encode()


def test_han_characters_are_words_of_their_own(kimi):
    text = "Kimi's漢字かなAPI 12345"
    words = Vocabulary.load(kimi[0]).tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in words] == ["Kimi's", "漢字", "かな", "API", " ", "123", "45"]


@pytest.mark.parametrize("content", [b"YQ==", b"YQ== x", b"! 0", b"YQ== 1", b"YQ== 0\nYQ== 1", b"\xff"])
def test_a_damaged_list_is_refused(kimi, content):
    (kimi[0] / "tiktoken.model").write_bytes(content)
    with pytest.raises(SetupError, match=r"tiktoken\.model must"):
        Vocabulary.load(kimi[0])
