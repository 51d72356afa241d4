"""`kvbaton check`: runs the checks that `serve` makes at its start, without loading the weights.

It has no rules of its own. It runs `serve`'s preflight, and then the first step of each role, in this one process.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml

from kvbaton.cli import preflight
from kvbaton.cli.ports import CannotListen, Ports
from kvbaton.config import ClusterConfig
from kvbaton.config.resolve import SECTIONS
from kvbaton.model.hub import HubOutOfReach, MissingWeights, find_model
from kvbaton.setup_error import SetupError
from kvbaton.telemetry import tracing


class _Findings(NamedTuple):
    unchecked: list[str]  # what could not be checked, and why
    sizes: list[str]  # what the workers' ranks would hold


def check(config: ClusterConfig) -> str:
    """Raises what `serve` would. Otherwise describes the config."""
    preflight.check_settings(config)
    spans_hosts = preflight.why_not_on_one_host(config)
    notes = [f"{spans_hosts}. Each host was taken to be like this one."] if spans_hosts else _try_ports(config)
    models = _try_models(config)
    return describe(config, notes + models.unchecked, models.sizes)


def describe(config: ClusterConfig, notes: Sequence[str] = (), sizes: Sequence[str] = ()) -> str:
    """Every setting, defaults included, as a config file that means the same."""
    ctx, gen = config.context_servers.num_instances, config.generation_servers.num_instances
    lines = [f"{'Valid as far as it was checked' if notes else 'Valid'}: a router, {ctx} ctx and {gen} gen.", *notes]
    if config.ignored_keys:
        lines.append(f"These keys have no effect here: {', '.join(config.ignored_keys)}")
    header = "".join(f"# {' '.join(line.split())}\n" for line in (*lines, *sizes))
    return header + yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def _try_ports(config: ClusterConfig) -> list[str]:
    """Returns a note if a port is taken. That is no error: a config is often checked while the old server runs."""
    try:
        with Ports() as ports:
            preflight.with_addresses(config, ports)
    except CannotListen as error:
        return [f"On this host, as it is now, serve {error}."]
    return []


def _try_models(config: ClusterConfig) -> _Findings:
    found: dict[tuple[str, str | None], Path] = {}

    def fetch(model: str, revision: str | None) -> Path:
        if (model, revision) not in found:
            found[model, revision] = find_model(model, revision)
        return found[model, revision]

    try:
        fetch(config.model, config.revision)
    except HubOutOfReach as error:
        left = "the architecture, max_seq_len, the split, tokenizer, chat template, drafter, tensors and memory"
        return _Findings([f"Not checked: {left}. {error}."], [])

    try:
        preflight.check_models(config, fetch)
        config = preflight.with_folders(config, fetch)
    except HubOutOfReach as error:
        sections = {name: getattr(config, name).model_copy(update={"speculative_config": None}) for name in SECTIONS}
        unchecked, sizes = _try_models(config.model_copy(update=sections))
        return _Findings([f"Not checked: the drafter. {error}.", *unchecked], sizes)

    hub_names = {folder: model for (model, _), folder in found.items() if not Path(model).expanduser().is_dir()}
    return _try_roles(config, hub_names)


def _try_roles(config: ClusterConfig, hub_names: Mapping[Path, str]) -> _Findings:
    """Runs each role's own preflight. The folders in `hub_names` may lack weights that `serve` would download."""
    from kvbaton_engine.worker.preflight import prepare_worker
    from kvbaton_engine.worker.sizes import describe_ranks
    from kvbaton_router.preflight import plan_router

    with _starting("router"):
        tracing.start("router", "check", config.otlp_config.otlp_traces_endpoint)
        plan_router(config)
    sections = {role: section for role in ("ctx", "gen") if (section := config.section(role)).num_instances}
    workers = sum(section.num_instances for section in sections.values())
    ranks = sum(section.num_instances * section.ranks for section in sections.values())
    notes, sizes = set(), []
    for role, section in sections.items():
        with _starting(f"{role}-0"):
            try:
                neighbours = (1, section.ranks_per_host) if preflight.why_not_on_one_host(config) else (workers, ranks)
                prepare_worker(Path(config.model), section, *neighbours)
            except MissingWeights as error:
                if not (name := hub_names.get(error.folder)):
                    raise
                notes.add(f"Not checked: tensors and memory. The weights of {name} are not downloaded yet.")
            sizes += [f"{role} {line}." for line in describe_ranks(Path(config.model), section)]
    return _Findings(sorted(notes), sizes)


@contextmanager
def _starting(child: str) -> Iterator[None]:
    """Prefixes an error with the child's name, as `serve` does."""
    try:
        yield
    except SetupError as error:
        error.args = (f"{child} could not start: {error}",)
        raise
