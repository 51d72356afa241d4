"""However a model's files describe its tokenizer, ids and text are those of the installed transformers."""

import json
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from kvbaton.setup_error import SetupError
from kvbaton.text.chat_template import ChatTemplate
from kvbaton.text.detokenizer import TextRules, TextStream
from kvbaton.text.markup.formats import Formats
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import StopRules
from kvbaton_router.request import Conversation
from kvbaton_router.request.parse import validate
from kvbaton_router.request.prompts import Prompter

WORDS = ["hi", "there", "think", " ", " ", "  ", "\n", "é", "1", "<s>", "</s>", "<think>", "</think>", "<x>", "<pad>"]
WORDS += ["▁<PRE>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.content }}{{ eos_token }}{% endfor %}<think>"
ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
SPECIAL = ["<unk>", "<s>", "</s>"]
SIZE = 280  # of each base vocabulary


def trained(tokenizer, alphabet, specials):
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(
        ["hi there, think of the other thing  hi  there; thinking hither and thither"], trainer
    )
    assert tokenizer.get_vocab_size() == SIZE
    return tokenizer


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return trained(tokenizer, pre_tokenizers.ByteLevel.alphabet(), SPECIAL)


def qwen():
    tokenizer = byte_level()
    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return tokenizer


def sentencepiece(prepend=True, normalized=False):
    """Llama 2's layout, or without `prepend` the one that later converters write."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learnt = json.loads(trained(learner, [], SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]).to_str())["model"]
    merges = list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if prepend:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens([AddedToken(text, normalized=normalized) for text in SPECIAL])
    return tokenizer


def gemma():
    """No space is put before a text."""
    tokenizer = sentencepiece()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def of_type(model_type):
    return {"config.json": {"model_type": model_type, "vocab_size": SIZE + 8}}


def listing(*added, **flags):
    """An `added_tokens_decoder` of the base's special tokens, and these after the vocabulary."""
    known = {i: {"content": text, "special": True, "normalized": False} | flags for i, text in enumerate(SPECIAL)}
    return {"added_tokens_decoder": known | dict(enumerate(added, SIZE))}


THINK = listing({"content": "<think>", "special": False}, {"content": "</think>", "special": True, "lstrip": True})
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
QWEN = THINK | {"tokenizer_class": "Qwen2Tokenizer", "pad_token": "<pad>", "additional_special_tokens": ["<think>"]}
# The base, its tokenizer_config.json, and any other files.
LAYOUTS = {
    "added only in the config": (byte_level, THINK),
    "the same, of GPT-2's class": (byte_level, THINK | {"tokenizer_class": "GPT2Tokenizer"}),
    "the same, misnamed as Llama's": (byte_level, THINK | LLAMA),
    "flags changed in the config": (byte_level, listing(rstrip=True)),
    "listed with a gap": (byte_level, {"added_tokens_decoder": {SIZE + 2: {"content": "<x>"}}}),
    "a role for a plain added token": (byte_level, THINK | {"eos_token": "<think>"}),
    "added only by a role": (byte_level, listing() | {"pad_token": "<pad>", "thought_token": "<think>"}),
    "a role as an object": (byte_level, {"pad_token": {"__type": "AddedToken", "content": "<pad>", "lstrip": True}}),
    "additional tokens": (byte_level, THINK | {"additional_special_tokens": ["<x>", "<think>"]}),
    "extra tokens by name": (byte_level, {"extra_special_tokens": {"image_token": "<x>"}}),
    "added_tokens.json": (
        byte_level,
        {"additional_special_tokens": ["<x>"]},
        {"added_tokens.json": {"<think>": SIZE + 1, "<x>": SIZE}},
    ),
    "special_tokens_map.json": (
        byte_level,
        {},
        {"special_tokens_map.json": {"eos_token": {"content": "<pad>"}, "additional_special_tokens": ["<x>"]}},
    ),
    "older files that are overruled": (
        byte_level,
        THINK,
        {"special_tokens_map.json": {"eos_token": "<pad>"}, "added_tokens.json": {"<x>": SIZE}},
    ),
    "Qwen2's class": (qwen, QWEN, {"config.json": {"model_type": "qwen3", "vocab_size": SIZE + 8}}),
    "Qwen2, misnamed": (qwen, QWEN | LLAMA, {"config.json": {"model_type": "qwen2", "vocab_size": SIZE + 8}}),
    "Prepend, not legacy": (sentencepiece, LLAMA | {"legacy": False}),
    "Prepend, legacy": (sentencepiece, LLAMA | {"legacy": True}),
    "Prepend, legacy unsaid": (sentencepiece, {"tokenizer_class": "LlamaTokenizerFast"}),
    "Prepend, no prefix space": (sentencepiece, LLAMA | {"add_prefix_space": False}),
    "Prepend, the generic class": (sentencepiece, {"legacy": False}),
    "Prepend, normalised tokens": (lambda: sentencepiece(normalized=True), LLAMA | {"legacy": False}),
    "Prepend, added in the config": (sentencepiece, LLAMA | THINK | {"add_bos_token": False}),
    "a space in an added token": (sentencepiece, LLAMA | listing({"content": "▁<PRE>", "special": True})),
    "Metaspace, legacy": (lambda: sentencepiece(prepend=False), LLAMA | {"legacy": True}),
    "Qwen3-MoE, unnamed": (qwen, QWEN | {"tokenizer_class": None}, of_type("qwen3_moe")),
    "Qwen3-Next, unnamed": (qwen, QWEN | {"tokenizer_class": None}, of_type("qwen3_next")),
    "Qwen3.5, misnamed": (qwen, QWEN, of_type("qwen3_5")),
    "DeepSeek, as Llama's class": (byte_level, LLAMA | THINK | {"legacy": True}, of_type("deepseek_v3")),
    "gpt-oss": (qwen, THINK, of_type("gpt_oss")),
    "Gemma 4": (gemma, THINK | {"tokenizer_class": "GemmaTokenizer"}, of_type("gemma4")),
    "Mistral": (sentencepiece, LLAMA | {"legacy": False}, of_type("mistral")),
    "Mixtral, legacy": (lambda: sentencepiece(prepend=False), LLAMA | {"legacy": True}, of_type("mixtral")),
    "Phi-3": (sentencepiece, LLAMA | listing(rstrip=True) | {"legacy": False}, of_type("phi3")),
    "Phi-4": (qwen, THINK | {"tokenizer_class": "GPT2Tokenizer"}, of_type("phi3")),
    "Granite": (qwen, THINK | {"tokenizer_class": "GPT2Tokenizer"}, of_type("granitemoe")),
    "Gemma 3": (gemma, THINK | {"tokenizer_class": "GemmaTokenizer"}, of_type("gemma3_text")),
}


def write(folder, base, settings, others=None):
    base().save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE} | ROLES | settings
    files = {"config.json": {"model_type": "llama", "vocab_size": SIZE + 8}, "tokenizer_config.json": settings}
    for name, content in (files | (others or {})).items():
        (folder / name).write_text(json.dumps(content))
    return folder


def streamed(vocabulary, tokens, skip):
    stream = TextStream(TextRules(vocabulary, StopRules(skip_special_tokens=skip)))
    return "".join(piece.text for pieces in [*map(stream.push, tokens), stream.flush()] for piece in pieces)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_and_text_are_those_of_transformers(tmp_path, layout):
    write(tmp_path, *LAYOUTS[layout])
    vocabulary, reference = Vocabulary.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    prompter = Prompter(vocabulary, ChatTemplate.load(tmp_path), {}, Formats())
    assert vocabulary.tokenizer.get_vocab() == reference.get_vocab()
    assert reference.eos_token_id in vocabulary.eos_ids

    chance, start = random.Random(0), reference.convert_tokens_to_ids("h")
    for _ in range(100):
        text = "".join(chance.choices(WORDS, k=chance.randint(1, 8)))
        for add_special_tokens in (True, False):
            tokens = reference.encode(text, add_special_tokens=add_special_tokens)
            assert list(prompter.encode(text, add_special_tokens)) == tokens, text
        assert vocabulary.tokenizer.decode(tokens, skip_special_tokens=False) == reference.decode(tokens)
        for skip in (True, False):  # an answer continues a prompt, so it keeps a space at its start
            expected = reference.decode([start, *tokens], skip_special_tokens=skip)
            assert "h" + streamed(vocabulary, tokens, skip) == expected, text

    messages = [{"role": "user", "content": "hi there"}, {"role": "user", "content": " think"}]
    tokens = prompter.encode_chat(prompter.render(validate(Conversation, {"messages": messages})), False)
    assert list(tokens) == reference.apply_chat_template(messages, return_dict=False)


def test_the_fingerprint_covers_what_the_settings_change(tmp_path):
    layouts = [
        (byte_level, {}),
        (byte_level, THINK),
        *((sentencepiece, LLAMA | {"legacy": on}) for on in (True, False)),
    ]
    digests = [Vocabulary.load(write(tmp_path, *layout)).digest for layout in layouts * 2]
    assert digests[:4] == digests[4:]
    assert len(set(digests)) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": []},
        {"added_tokens_decoder": {"x": {}}},
        {"pad_token": {"lstrip": True}},
        {"eos_token": 2},
    ],
    ids=str,
)
def test_a_malformed_token_is_refused(tmp_path, settings):
    with pytest.raises(SetupError, match="list a token wrongly"):
        Vocabulary.load(write(tmp_path, byte_level, settings))
