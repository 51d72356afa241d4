"""Turns keys, as people write them, into a validated `ClusterConfig`."""

import difflib
from collections.abc import Mapping
from functools import reduce
from typing import Any, get_args

from pydantic import ValidationError

from kvbaton.config.foreign import LACKING, NO_EFFECT, has_no_effect, lacking
from kvbaton.config.schema import DEFAULT_MODEL, ClusterConfig, Section, WorkerConfig
from kvbaton.from_vllm.advice import advice_for
from kvbaton.from_vllm.flags import FLAGS, spelled
from kvbaton.setup_error import SetupError

KeyPath = tuple[str, ...]

SECTIONS = ("context_servers", "generation_servers")
_GRAPHS_ON = "cuda_graph_config.enabled"
_MTP_DRAFTS = "speculative_config.num_nextn_predict_layers"
ALIASES = {
    "cuda_graph_config.padding_enabled": "cuda_graph_config.enable_padding",
    "free_gpu_memory_fraction": "kv_cache_config.free_gpu_memory_fraction",
    _MTP_DRAFTS: "speculative_config.max_draft_len",
    "speculative_config.prompt_lookup_num_tokens": "speculative_config.max_draft_len",
    "speculative_config.speculative_model_dir": "speculative_config.speculative_model",
    "use_cuda_graph": _GRAPHS_ON,
}


class BadKey(SetupError):
    def __init__(self, path: KeyPath, problem: str) -> None:
        super().__init__(f"{'.'.join(path)}: {problem}")
        self.path = path


def schema_keys(section: type[Section]) -> list[str]:
    """The dotted names of a section's settings, without those of the `*_servers` sections in it."""
    keys = []
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
        if name not in SECTIONS and not field.exclude:
            keys += [f"{name}.{key}" for key in schema_keys(inner)] if inner else [name]
    return keys


_CLUSTER_KEYS = schema_keys(ClusterConfig)
_WORKER_KEYS = schema_keys(WorkerConfig)
_SECTION_ONLY_KEYS = ("num_instances", "urls", "dns")
_GROUPS = {key.partition(".")[0] for key in _CLUSTER_KEYS + _WORKER_KEYS if "." in key}

# One level of the file, flat: dotted name -> (where it was written, its value). None asks for the default.
_Level = dict[str, tuple[KeyPath, Any]]


def parse_config(keys: Mapping[str, Any]) -> ClusterConfig:
    """Builds the config, or raises a `SetupError` that names the first key at fault."""
    ignored: set[str] = set()
    top = _read_level({key: value for key, value in keys.items() if key not in SECTIONS}, (), ignored)
    shared = {name: top.pop(name) for name in list(top) if name not in _CLUSTER_KEYS}
    ctx, gen = (_inherit(shared, _read_level(keys.get(name), (name,), ignored)) for name in SECTIONS)
    _share_settings(top, ctx, gen)

    settings = top | {
        f"{section}.{name}": setting
        for section, level in zip(SECTIONS, (ctx, gen), strict=True)
        for name, setting in level.items()
    }
    config = _validate(settings, tuple(sorted(ignored)))
    _check_topology(config)
    return config


def _read_level(keys: Any, base: KeyPath, ignored: set[str]) -> _Level:
    known = [*_WORKER_KEYS, "model"] if base else _CLUSTER_KEYS + _WORKER_KEYS
    level: _Level = {}

    def read(mapping: Any, prefix: KeyPath) -> None:
        if not isinstance(mapping, Mapping | None):
            raise BadKey(base + prefix, f"should hold keys, not {mapping!r}")
        for key, value in (mapping or {}).items():
            written = (*prefix, str(key))
            path, name = base + written, ".".join(written)
            if name == _MTP_DRAFTS and not value:  # as in the config of a deployment without MTP
                continue
            name = ALIASES.get(name, name)
            if name == "cuda_graph_config" and value in (None, "None"):  # TensorRT-LLM's ways to turn them off
                name, value = _GRAPHS_ON, False
            for lack in lacking(name):
                if value is not None and lack.asks(value):
                    given = "" if isinstance(value, Mapping) else f" (got {value!r})"
                    raise BadKey(path, f"kvbaton does not support {lack.feature}{given}{lack.advice}")
            if has_no_effect(name, value):
                ignored.add(name)
            elif name in _SECTION_ONLY_KEYS and not base:
                raise BadKey(path, "belongs under context_servers or generation_servers")
            elif name in level and level[name][1] != value:
                raise BadKey(path, f"contradicts {'.'.join(level[name][0])}")
            elif name in known or (name == "speculative_config" and not value):
                level[name] = (path, value)
            elif name in _GROUPS and any(other.startswith(f"{name}.") for other in known):
                read(value, written)
            elif not lacking(name):
                raise BadKey(path, _unknown(name, known))

    read(keys, ())
    return level


def _unknown(name: str, known: list[str]) -> str:
    if name in _CLUSTER_KEYS or name in _GROUPS:
        return "belongs at the top level"
    if (flag := FLAGS.get(in_python := name.replace("-", "_"))) and flag.key != name:
        as_key = f", or write the key {flag.key}" if flag.key else ""
        return f"is vLLM's name; give the flag {spelled(in_python)}{as_key}"
    candidates = {*known, *_GROUPS, *SECTIONS, *NO_EFFECT, *(row.key for row in LACKING)}
    group, _, leaf = name.rpartition(".")
    if group in _GROUPS:  # a key of another group is worth naming only if it is nearly the same
        candidates = {
            other
            for other in candidates
            if other.startswith(f"{group}.") or difflib.get_close_matches(leaf, other.split("."), cutoff=0.8)
        }

    def likeness(other: str) -> tuple[bool, float, float, str]:
        # Compare the last part of the name first, to match a key that is at the wrong depth or lacks its `_ms`.
        other_leaf = other.rpartition(".")[2]
        leaves = difflib.SequenceMatcher(None, leaf, other_leaf)
        return other_leaf == f"{leaf}_ms", leaves.ratio(), difflib.SequenceMatcher(None, name, other).ratio(), other

    problem = f"unknown key; the nearest known one is {max(candidates, key=likeness)}"
    advice = None if "." in name else advice_for(in_python)
    return f"{problem}. In place of vLLM's {spelled(in_python)}: {advice}" if advice and name.isprintable() else problem


def _inherit(shared: _Level, own: _Level) -> _Level:
    if "speculative_config" in own:  # an empty one in a section turns off the top level's drafter
        shared = {name: setting for name, setting in shared.items() if not name.startswith("speculative_config")}
    if any(name.startswith("cuda_graph_config.") for name in own):  # any such key overrides the top level's `enabled`
        shared = {name: setting for name, setting in shared.items() if name != _GRAPHS_ON}
    return {name: (path, value) for name, (path, value) in (shared | own).items() if value not in (None, {})}


def _share_settings(top: _Level, ctx: _Level, gen: _Level) -> None:
    """Gives ctx and gen the same model and grammar engine, since either can change an answer."""
    model = top.get("model", ((), None))[1] or DEFAULT_MODEL
    for level in (ctx, gen):
        path, own = level.pop("model", ((), model))
        if own != model:
            raise BadKey(path, f"{own!r} is not the cluster's model, {model!r}; set model once, at the top level")
    if backend := gen.get("guided_decoding_backend") or ctx.get("guided_decoding_backend"):
        ctx.setdefault("guided_decoding_backend", backend)
        gen.setdefault("guided_decoding_backend", backend)


def _validate(settings: _Level, ignored: tuple[str, ...]) -> ClusterConfig:
    nested: dict[str, Any] = {"ignored_keys": ignored}
    for name, (_, value) in settings.items():
        *groups, leaf = name.split(".")
        if value is not None:
            reduce(lambda outer, group: outer.setdefault(group, {}), groups, nested)[leaf] = value
    try:
        return ClusterConfig.model_validate(nested)
    except ValidationError as errors:
        error = errors.errors()[0]
    place = tuple(part for part in error["loc"] if isinstance(part, str))
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if setting := settings.get(".".join(place)):
        hint = (
            "; put it in quotes" if error["type"] == "string_type" and isinstance(error["input"], int | float) else ""
        )
        raise BadKey(setting[0], f"{problem} (got {error['input']!r}){hint}")
    # A whole group is at fault. It may have been written at the top level.
    inside = [path for name, (path, _) in settings.items() if name.startswith(f"{'.'.join(place[:2])}.")]
    if len(place) > 1 and not any(path[0] in SECTIONS for path in inside):
        place = place[1:]
    raise BadKey(place, "is required" if error["type"] == "missing" else problem)


def _check_topology(config: ClusterConfig) -> None:
    ctx, gen = config.context_servers, config.generation_servers
    if gen.num_instances == 0:
        raise BadKey(("generation_servers", "num_instances"), "should be at least 1")
    for key in ("guided_decoding_backend", "quantization", "kv_cache_config.dtype"):
        in_ctx, in_gen = (reduce(getattr, key.split("."), section) or "unset" for section in (ctx, gen))
        if in_ctx != in_gen and (ctx.num_instances or ctx.dns):
            problem = f"is {in_gen}, but {in_ctx} in context_servers; the two would give different answers"
            raise BadKey(("generation_servers", *key.split(".")), problem)
    seen: set[str] = set()
    for url in sorted({*ctx.urls} & {*gen.urls}):
        problem = f"kvbaton does not support one worker in both roles ({url} is in context_servers.urls too)"
        raise BadKey(("generation_servers", "urls"), f"{problem}; list it only here, as a gen worker can prefill too")
    for name, section in zip(SECTIONS, (ctx, gen), strict=True):
        for url in section.urls:
            if url in seen:
                raise BadKey((name, "urls"), f"{url} is listed twice; each worker has its own address")
            seen.add(url)
