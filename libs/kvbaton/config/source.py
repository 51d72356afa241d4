"""Where keys come from: a YAML file, and `KEY=VALUE` overrides and vLLM's flags on top of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from kvbaton.config.resolve import SECTIONS, BadKey, KeyPath, parse_config
from kvbaton.config.schema import ClusterConfig
from kvbaton.from_vllm.flags import FLAGS, spelled
from kvbaton.setup_error import SetupError


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"{key.value} was already given on line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        return self.construct_object(node, deep=True)  # deep=True refuses a value that contains an alias of itself


def load_config(file: Path | None = None, overrides: Sequence[str] = (), **options: Any) -> ClusterConfig:
    """Reads `file`, then applies `overrides` in order, then the top-level `options` that are not None.

    An option may also be one of vLLM's flags, such as `max_model_len`. That replaces the file's value for every worker.
    """
    keys, root = _read(file) if file else ({}, None)
    flags = {name: value for name, value in options.items() if name in FLAGS and value is not None}
    assignments = [*map(_assignment, overrides)]
    assignments += [((key,), value) for key, value in options.items() if key not in FLAGS and value is not None]
    for name, value in flags.items():
        for key in filter(None, (FLAGS[name].key, FLAGS[name].replaces)):
            for level in ((), *zip(SECTIONS)):
                keys = _without(keys, (*level, *key.split(".")))
        assignments += _flag_assignments(name, value)
    for path, value in assignments:
        keys = _with(keys, path, value)
    try:
        return parse_config(keys)
    except BadKey as error:
        for name in flags:
            if (key := FLAGS[name].key) and f"{'.'.join(error.path)}.".startswith(f"{key}."):
                raise SetupError(f"{spelled(name)} sets {error}") from None
        overridden = any(error.path[: len(path)] == path for path, _ in assignments)
        line = None if overridden else _line(root, error.path)
        raise SetupError(f"{file}:{line}: {error}" if line else str(error)) from None


def as_overrides(config: ClusterConfig) -> list[str]:
    """The `KEY=VALUE` arguments from which another process rebuilds `config`."""
    keys = config.model_dump(exclude_defaults=True)
    # Each value is dumped inside a list, which keeps it on one line, with no end-of-document mark.
    dumped = {key: yaml.safe_dump([value], default_flow_style=True, width=2**31) for key, value in keys.items()}
    return [f"{key}={text.strip()[1:-1]}" for key, text in dumped.items()]


def _read(file: Path) -> tuple[dict[str, Any], yaml.Node | None]:
    try:
        loader = _Loader(file.read_bytes())
        root = loader.get_single_node()
        keys = loader.construct_document(root) if root else None
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{file}{line}: {_problem(error)}") from None
    except Exception as error:  # a bad tagged value, such as `!!bool a`, can make PyYAML raise anything
        raise SetupError(f"{file} is not YAML in UTF-8: {_problem(error)}") from None
    if not isinstance(keys, dict | None):
        raise SetupError(f"{file} should hold keys, such as `model: NAME`")
    return keys or {}, root


def _problem(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError):
        return ", ".join(filter(None, (error.context, error.problem)))
    return " ".join(str(error).split())


def _assignment(override: str) -> tuple[KeyPath, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise SetupError(f"--set takes KEY=VALUE, not {override!r}")
    try:
        return tuple(key.strip().split(".")), yaml.load(text, _Loader)
    except Exception as error:  # a bad tagged value can make PyYAML raise anything
        raise SetupError(f"--set {key}: the value is not YAML: {_problem(error)}") from None


def _flag_assignments(name: str, given: Any) -> list[tuple[KeyPath, Any]]:
    """The keys that one of vLLM's flags sets. A mapping is set key by key, so that `--set` can add to it."""
    flag = FLAGS[name]
    try:
        value = flag.read(given)
    except ValueError as error:
        raise SetupError(f"{spelled(name)} {error}") from None
    path = tuple(flag.key.split("."))
    if isinstance(value, dict):
        return [((*path, key), item) for key, item in value.items()]
    return [(path, value)] if flag.key else []


def _without(keys: Any, path: KeyPath) -> Any:
    """A copy that lacks one key, whether that was written nested or with dots."""
    if not isinstance(keys, dict):
        return keys
    kept = {key: value for key, value in keys.items() if key != ".".join(path)}
    return kept | {path[0]: _without(kept[path[0]], path[1:])} if path[0] in kept else kept


def _with(keys: Any, path: KeyPath, value: Any) -> dict[str, Any]:
    """A copy with one key set. Nothing is changed in place, as an anchor may share it between the two sections."""
    old = keys if isinstance(keys, dict) else {}
    return old | {path[0]: _with(old.get(path[0]), path[1:], value) if path[1:] else value}


def _line(node: yaml.Node | None, path: KeyPath) -> int | None:
    """The line of the key at `path`, or else of the nearest key above it."""
    line = None
    for part in path:
        entries = node.value if isinstance(node, yaml.MappingNode) else []
        found = [(key, value) for key, value in entries if key.value == part]
        if not found:
            break
        key, node = found[-1]  # keys merged in by `<<` come first, and later ones override them
        line = key.start_mark.line + 1
    return line
