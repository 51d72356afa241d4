"""Reads vLLM's flags from a command line, in vLLM's own syntax, which click does not have."""

import difflib
import re
from collections import deque
from typing import Any

import typer
from typer.core import TyperCommand

from kvbaton.from_vllm.advice import OTHERWISE, SHORT_NAMES, advice_for
from kvbaton.from_vllm.flags import FLAGS, JSON, SEVERAL, SWITCH, json_or_text, spelled
from kvbaton.setup_error import SetupError

_SHORT_NAMES = SHORT_NAMES | {flag.short: name for name, flag in FLAGS.items() if flag.short}
_OPTION = re.compile(r"--?[A-Za-z][\w-]*")  # not a negative number, which is a value


class TakesVllmFlags(TyperCommand):
    """A command that takes vLLM's flags beside its own options. `flags_of` gives their values.

    No refusal quotes the value of a flag that we do not take, since it may be a secret.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {name: param for param in self.get_params(ctx) for name in (*param.opts, *param.secondary_opts)}
        flags: dict[str, Any] = {}
        rest, passed_on = deque(args), []
        while rest and rest[0] != "--":
            argument = rest.popleft()
            option = match[0] if (match := _OPTION.match(argument)) else ""
            if option and option not in own and (option in _SHORT_NAMES or option[:2] not in own):
                _read_flag(option, argument.removeprefix(option), rest, flags, list(own))
                continue
            passed_on.append(argument)
            if option == argument and option in own and rest and not getattr(own[option], "is_flag", False):
                passed_on.append(rest.popleft())  # its value, whatever that looks like
        ctx.meta[__name__] = flags
        left = super().parse_args(ctx, [*passed_on, *rest])
        if len(flags.get("served_model_name") or ()) > 1 and not (ctx.params.get("model") or ctx.params.get("file")):
            raise SetupError("--served-model-name takes every name that follows it, so give the model before it")
        return left

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        rows = []
        for name, flag in FLAGS.items():
            usage = f"{spelled(name)} {flag.takes}".strip()
            meaning = f"Sets {flag.key}." if flag.key else "Is always on."
            rows.append((f"{flag.short}, {usage}" if flag.short else usage, meaning))
        with formatter.section("vLLM's flags"):
            formatter.write_dl(rows, col_max=36)
        super().format_epilog(ctx, formatter)


def flags_of(context: typer.Context) -> dict[str, Any]:
    """As `load_config` takes them."""
    flags: dict[str, Any] = context.meta[__name__]
    return flags


def _read_flag(option: str, attached: str, rest: deque[str], flags: dict[str, Any], own: list[str]) -> None:
    """Adds one flag to `flags`. `attached` is the rest of its argument: `.FIELD`, `=VALUE`, both or nothing."""
    name = _SHORT_NAMES.get(option.rstrip("0123456789")) or option.lstrip("-").replace("-", "_")  # as in -O3
    field, equals, value = attached.partition("=")
    turned_off = name.startswith("no_")
    flag = FLAGS.get(name := name.removeprefix("no_"))
    if not flag or (turned_off and flag.takes != SWITCH) or option[-1].isdigit():
        raise _refusal(option, name, own)
    if field and not (flag.takes == JSON and field.startswith(".")):
        raise SetupError(f"{option} should be followed by a space or by =")
    if flag.takes == SWITCH:
        if equals:
            raise SetupError(f"{option} takes no value: give {spelled(name)} or {spelled(f'no_{name}')}")
        flags[name] = not turned_off
        return

    values = [value] if equals else []
    while rest and rest[0] != "--" and not _OPTION.match(rest[0]):
        if values and (equals or flag.takes != SEVERAL):
            break
        values.append(rest.popleft())
    if not values:
        raise SetupError(f"{option} needs a value: {option} {flag.takes}")
    if flag.takes == JSON:
        given = {field[1:].replace("-", "_"): json_or_text(values[0])} if field else json_or_text(values[0])
        before = flags.get(name)
        flags[name] = before | given if isinstance(before, dict) and isinstance(given, dict) else given
    else:
        flags[name] = values if flag.takes == SEVERAL else values[0]
    if flags[name] in ("None", ""):  # vLLM's ways to leave a flag unset
        del flags[name]


def _refusal(option: str, name: str, own: list[str]) -> SetupError:
    if not (advice := advice_for(name)):
        nearest = difflib.get_close_matches(spelled(name), [*own, *map(spelled, FLAGS)], n=1, cutoff=0.85)
        advice = f"did you mean {nearest[0]}?" if nearest else f"{OTHERWISE}; --help lists the options"
    return SetupError(f"kvbaton does not take {option}: {advice}")
