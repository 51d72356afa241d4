"""Puts Grammar messages together from parts. A part that is a string stands for that markup."""

import re
from collections.abc import Iterable, Sequence

from kvbaton.v1.common_pb2 import Grammar

Part = Grammar | str

TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


def text(exactly: str) -> Grammar:
    """Literal text in which nothing is treated as a tag, as for text that a client chose."""
    return Grammar(text=exactly)


def free(until: Iterable[str], not_starting_with: Iterable[str] = (), max_tokens: int | None = None) -> Grammar:
    return Grammar(free_text=Grammar.FreeText(until=until, not_starting_with=not_starting_with, max_tokens=max_tokens))


def sequence(*parts: Part) -> Grammar:
    flat = [step for part in parts for step in _steps(part)]
    return flat[0] if len(flat) == 1 else Grammar(sequence=Grammar.Parts(parts=flat))


def one_of(*parts: Part) -> Grammar:
    return sequence(parts[0]) if len(parts) == 1 else Grammar(one_of=Grammar.Parts(parts=map(sequence, parts)))


def repeat(part: Part, least: int = 0, most: int | None = None) -> Grammar:
    return Grammar(repeat=Grammar.Repeat(part=sequence(part), min=least, max=most))


def optional(*parts: Part) -> Grammar:
    return repeat(sequence(*parts), most=1)


def separated(part: Grammar, separator: Part) -> Grammar:
    """One or more."""
    return sequence(part, repeat(sequence(separator, part)))


def members(parts: Sequence[tuple[Grammar, bool]], separator: Part = "") -> Grammar:
    """An object's members, each given with whether it is required.

    Up to the last required one, they keep their order. Any optional ones may follow, so a model that has passed over
    one can still write it. To keep it from writing one twice would take a grammar of exponential size.
    """
    required = [at for at, (_, is_required) in enumerate(parts) if is_required]
    others = [part for part, is_required in parts if not is_required]
    more = repeat(sequence(separator, one_of(*others))) if others else sequence()
    if not required:
        return optional(one_of(*others), more) if others and separator else more
    first, last = required[0], required[-1]
    before = [optional(part, separator) for part, _ in parts[:first]]
    after = [(sequence if needed else optional)(separator, part) for part, needed in parts[first + 1 : last + 1]]
    return sequence(*before, parts[first][0], *after, more)


def _steps(part: Part) -> Sequence[Grammar]:
    """A tag is one token where the tokenizer has one. Sequences are flattened, since protobuf limits nesting."""
    if isinstance(part, str):
        pieces = filter(None, TAG.split(part))
        return [Grammar(special_token=piece) if TAG.fullmatch(piece) else text(piece) for piece in pieces]
    return part.sequence.parts if part.HasField("sequence") and not part.start_after else [part]


GAP = repeat(one_of(" ", "\n"), most=4)  # between tags, where models differ
