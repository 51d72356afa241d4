"""A prompts file: plain text with one prompt a line, or JSONL with `prompt`, `messages` or `turns`."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvbaton.setup_error import SetupError

_KEYS = ("messages", "turns", "prompt")  # data sets often repeat the first message as `prompt`
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Prompt:
    messages: tuple[tuple[str, str], ...]  # (role, content), up to where the model first speaks
    follow_ups: tuple[str, ...] = ()  # what the user says after each of its answers


def read_prompts(path: Path) -> list[Prompt]:
    """Each prompt once, in the file's order."""
    if path.suffix.lower() in (".csv", ".tsv"):  # its header, quotes and other columns would pass for prompts
        raise SetupError(f"{path} is a table; save its prompts as a .txt file with one on each line, or as JSONL")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    jsonl = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or (lines and _opens_json(lines[0][1]))
    prompts = []
    for number, line in lines:
        try:
            prompts.append(_parse(line) if jsonl else Prompt((("user", line),)))
        except ValueError as error:
            raise SetupError(f"{path}:{number}: {error}") from None
    return list(dict.fromkeys(prompts))


def _opens_json(line: str) -> bool:
    """Indented JSON and arrays of records count, so that they are refused and not taken for lines of text."""
    with suppress(ValueError, RecursionError):
        value = json.loads(line)
        return isinstance(value[0] if value and isinstance(value, list) else value, dict)
    return line in ("{", "[", "[{")


def _parse(line: str) -> Prompt:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}); JSONL has one object on each line") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    key = next((key for key in _KEYS if record.get(key) is not None), None) if isinstance(record, dict) else None
    if key is None:
        raise ValueError("should be an object with prompt, messages or turns; JSONL has one on each line")
    value = record[key]
    if key == "prompt" and not isinstance(value, list):
        return Prompt((("user", _text(value, key)),))
    if not isinstance(value, list) or not value:
        raise ValueError(f"{key} should be a list that is not empty")
    if key == "turns":
        first, *later = (_text(turn, "each of turns") for turn in value)
        return Prompt((("user", first),), tuple(later))

    messages = [_message(message, key) for message in value]
    while messages and messages[-1][0] == "assistant":  # the answer is for the model to give
        messages.pop()
    if not any(role == "user" for role, _ in messages):
        raise ValueError(f"{key} has no message from the user")
    return Prompt(tuple(messages))


def _message(message: object, key: str) -> tuple[str, str]:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise ValueError(f"each of {key} should be an object whose role is one of {', '.join(_ROLES)}")
    role, content = message["role"], message.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if role != "user" and not content:
        return role, ""
    return role, _text(content, f"the content of a {role} message")


def _text(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} should be text that is not empty")
    value.encode()  # JSON can spell half of a surrogate pair, which is not text
    return value
