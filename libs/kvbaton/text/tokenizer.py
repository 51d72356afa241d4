"""A model's tokenizer, put together from its files as transformers does it, but without importing transformers.

tokenizer.json is not the whole of it. The settings files add tokens, and for SentencePiece models they decide where a
space is put before a word.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from kvbaton.model.files import read_json
from kvbaton.setup_error import SetupError
from kvbaton.text.tiktoken import from_tiktoken

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it

# In the order in which those that the vocabulary lacks get their ids.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_LLAMA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GEMMA_ROLES = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}
# By model type. TokenizersBackend takes tokenizer.json as it is.
_IMPOSED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("granite", "granitemoe", "mistral", "mistral3", "mixtral", "phi3"), "TokenizersBackend"),
}
_DEFAULT_CLASSES = dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Settings = dict[str, Any]


def load_tokenizer(folder: Path) -> Tokenizer:
    settings, config = _settings(folder), read_json(folder / "config.json")
    kind = _class_name(settings, config)
    with _reading_tokens(folder):
        tokenizer = _as_saved(folder, kind, settings)
        if kind == "LlamaTokenizer" and not is_byte_level(tokenizer):
            settings = _LLAMA_ROLES | settings
            tokenizer = _with_llama_spaces(tokenizer, settings)
        elif kind == "GemmaTokenizer":
            settings = _GEMMA_ROLES | settings
        tokenizer.add_tokens(_added_tokens(folder, tokenizer, settings))
        if kind == "Qwen2Tokenizer":  # it adds these once more, with the flags of a plain special token
            tokenizer.add_special_tokens(list(map(_spelling, [*_named(settings).values(), *_extra(settings)])))
    return tokenizer


def named_tokens(folder: Path) -> dict[str, str]:
    """The spelling of each token that has a role, such as `eos_token`."""
    with _reading_tokens(folder):
        return {role: _spelling(token) for role, token in _named(_settings(folder)).items()}


def is_byte_level(tokenizer: Tokenizer) -> bool:
    return tokenizer.decoder is not None and b'"ByteLevel"' in tokenizer.decoder.__getstate__()


def _as_saved(folder: Path, kind: str, settings: Settings) -> Tokenizer:
    path, ranks = folder / "tokenizer.json", folder / "tiktoken.model"
    if not path.is_file():
        if kind != "TikTokenTokenizer" or not ranks.is_file():
            raise SetupError(f"{folder} has no tokenizer.json")
        return from_tiktoken(ranks, {int(i): _spelling(t) for i, t in settings.get("added_tokens_decoder", {}).items()})
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise SetupError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@contextmanager
def _reading_tokens(folder: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise SetupError(f"the tokenizer's settings in {folder} list a token wrongly: {error!r}") from None


def _settings(folder: Path) -> Settings:
    """Reads tokenizer_config.json, and special_tokens_map.json too if it predates `added_tokens_decoder`."""
    settings = read_json(folder / "tokenizer_config.json")
    if not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.get("additional_special_tokens")
    if "added_tokens_decoder" in settings:
        return settings
    older = read_json(folder / "special_tokens_map.json")
    extra = settings["extra_special_tokens"] or older.get("additional_special_tokens")
    return settings | {"extra_special_tokens": extra} | older


def _class_name(settings: Settings, config: Settings) -> str:
    """The class that AutoTokenizer picks. For some model types, it ignores the one that the checkpoint names."""
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    model_type = str(config.get("model_type"))
    return _IMPOSED_CLASSES.get(model_type) or named or _DEFAULT_CLASSES.get(model_type, "")


def _with_llama_spaces(tokenizer: Tokenizer, settings: Settings) -> Tokenizer:
    """Rebuilds a Llama tokenizer to add the leading space as transformers does.

    Older files add it with a normaliser, which adds it again after every added token.
    """
    prefixed = settings.get("add_prefix_space") in (None, True)
    scheme = "never" if not prefixed else "always" if settings.get("legacy") else "first"
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]

    # A new one, since added tokens keep the form that the normaliser gave them when they were added.
    rebuilt = Tokenizer(tokenizer.model)
    rebuilt.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    rebuilt.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
    rebuilt.post_processor = tokenizer.post_processor
    rebuilt.add_tokens([token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())])
    return rebuilt


def _added_tokens(folder: Path, tokenizer: Tokenizer, settings: Settings) -> list[AddedToken]:
    """The added tokens, in the order in which they get ids. For one that already exists, only the flags change."""
    named, extra = list(_named(settings).values()), _extra(settings)
    if "added_tokens_decoder" in settings:
        listed = {int(i): _token(fields) for i, fields in settings["added_tokens_decoder"].items()}
    else:
        special = set(map(_spelling, named + extra))
        older = read_json(folder / "added_tokens.json")
        listed = {int(i): AddedToken(text, special=text in special) for text, i in older.items()}
        listed |= tokenizer.get_added_tokens_decoder()

    tokens = {token.content: token for _, token in sorted(listed.items())}
    for token in named + extra:
        tokens.setdefault(_spelling(token), _token(token, special=True))
    for token in named:
        tokens[_spelling(token)].special = True
    return list(tokens.values())


def _named(settings: Settings) -> Settings:
    """The usual roles, then any of the model's own."""
    own = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
    extra = settings["extra_special_tokens"] if isinstance(settings["extra_special_tokens"], dict) else {}
    return {role: settings[role] for role in _ROLES if settings.get(role)} | own | extra


def _extra(settings: Settings) -> list[Any]:
    """Special tokens with no role."""
    extra = settings["extra_special_tokens"]
    return extra if isinstance(extra, list) else []


def _token(written: str | Settings, **flags: bool) -> AddedToken:
    given = {flag: written[flag] for flag in _FLAGS if flag in written} if isinstance(written, dict) else {}
    return AddedToken(_spelling(written), **(given | flags))


def _spelling(written: str | Settings) -> str:
    spelling: str = written["content"] if isinstance(written, dict) else written
    return spelling
