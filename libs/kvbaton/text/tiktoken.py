"""Kimi's tokenizer, which is published as tiktoken's list of tokens, with no tokenizer.json."""

from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from kvbaton.setup_error import SetupError
from kvbaton.text.byte_level import to_piece

_RESERVED = 256  # ids after the file's own, for added tokens

# The file does not say how text is cut into words. Kimi does so as o200k does, but keeps runs of Han characters apart.
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def from_tiktoken(path: Path, added: Mapping[int, str]) -> Tokenizer:
    """`added` spells those of the reserved ids that are in use."""
    ranks = _read_ranks(path)
    # tiktoken first joins the two neighbours that make the token of the lowest rank, however they divide it.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in ranks
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    reserved = range(len(ranks), len(ranks) + _RESERVED)
    tokenizer.add_special_tokens([added.get(i, f"<|reserved_token_{i}|>") for i in reserved])
    return tokenizer


def _read_ranks(path: Path) -> dict[str, int]:
    """Each token's rank is also its id."""
    try:
        lines = map(str.split, path.read_text(encoding="utf-8-sig").splitlines())
        ranks = {to_piece(b64decode(token, validate=True)): int(rank) for token, rank in filter(None, lines)}
    except ValueError:
        raise SetupError(f"{path} must have a token in base64 and its rank on each line") from None
    if list(ranks.values()) != list(range(len(ranks))):
        raise SetupError(f"{path} must list each token once, with ranks that count up from 0")
    return ranks
