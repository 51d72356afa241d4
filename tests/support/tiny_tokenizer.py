"""The tokenizer of the tiny checkpoints: a byte-level BPE of 1,000 tokens, with a ChatML template.

A real vocabulary would be nearly all of a tiny model's arithmetic, and much of each process's start.
"""

import json
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB_SIZE = 1000  # it ends in the middle of a panel of the native kernels
EOS = 2
# As many as SmolLM2 has, so that ASCII characters have the same ids in both: "a" is 81.
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|reserved_{number}|>" for number in range(14))]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# So that some tokens span the punctuation of JSON, as a real model's do, and some the letters of `FOUR_LETTERS`.
_JSON = '{"name": "abab", "flags": [true, false, null], "words": ["abcd", "dada"], "inner": {"a": []}}\n'


@cache
def _trained() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    prose = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokenizer.train_from_iterator([prose, *[_JSON] * 10], trainer)
    return tokenizer


def save_tokenizer(folder: Path) -> None:
    _trained().save(str(folder / "tokenizer.json"))
    roles = {"unk_token": SPECIAL[0], "bos_token": SPECIAL[1], "eos_token": SPECIAL[EOS], "pad_token": SPECIAL[EOS]}
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": CHAT_TEMPLATE} | roles
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
