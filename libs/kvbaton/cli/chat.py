"""`kvbaton chat`."""

import sys
import time
from contextlib import suppress
from typing import Any

from rich.console import Console

from kvbaton.net.http_client import Api
from kvbaton.setup_error import SetupError

# Answers go to stdout and all else to stderr, so that a pipe gets the answers alone.
_notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)


def chat(url: str, message: str | None, system: str | None, sampling: dict[str, Any]) -> None:
    api = Api(url)
    request = {"model": api.model()["id"], "stream_options": {"include_usage": True}}
    request |= {name: value for name, value in sampling.items() if value is not None}
    opening = [{"role": "system", "content": system}] if system else []
    if message is not None:
        _ask(api, request, [*opening, {"role": "user", "content": message}])
        return

    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing and history)
        _notes.print(f"{request['model']}. /clear starts over, Ctrl-C stops an answer, Ctrl-D exits.")
    history = opening
    while (line := _read_line("> " if interactive else "")) is not None:
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _ask(api, request, asked)}]
            except (KeyboardInterrupt, SetupError) as error:
                if not interactive:
                    raise
                _notes.print(f"\n{str(error) or 'Stopped'}. This turn is forgotten.")


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None


def _ask(api: Api, request: dict[str, Any], messages: list[dict[str, str]]) -> str:
    """Prints the answer as it arrives, and returns it."""
    text, usage, began, first = "", None, time.monotonic(), 0.0
    for event in api.stream("/v1/chat/completions", request | {"messages": messages}):
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            thought, said = (choice["delta"].get(field) or "" for field in ("reasoning_content", "content"))
            if thought or said:
                first = first or time.monotonic()
                _notes.print(thought, end="")
                print(said, end="", flush=True)
                text += said
    print(flush=True)
    if usage and first and _notes.is_terminal and (count := usage["completion_tokens"]) > 1:
        rate = (count - 1) / (time.monotonic() - first)
        _notes.print(f"{count} tokens, the first in {(first - began) * 1000:.0f} ms, then {rate:.1f} a second")
    return text
