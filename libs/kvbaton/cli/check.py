"""`kvbaton check`."""

from pathlib import Path

import yaml

from kvbaton.architecture import Architecture
from kvbaton.chat_template import ChatTemplate
from kvbaton.config import ClusterConfig
from kvbaton.config.resolve import SECTIONS
from kvbaton.setup_error import SetupError
from kvbaton.split import shards


def describe(config: ClusterConfig) -> str:
    """Every setting, defaults included, as a config file that means the same."""
    if config.chat_template:
        ChatTemplate.given(config.chat_template)
    ctx, gen = config.context_servers.num_instances, config.generation_servers.num_instances
    header = f"# Valid: a router, {ctx} ctx and {gen} gen.\n"
    if max(config.context_servers.ranks, config.generation_servers.ranks) > 1:
        if folder := _folder_at_hand(config):
            check_splits(config, Architecture.load(folder))
        else:
            header += "# The model is not on this host, so whether it can be split this way is checked at start.\n"
    if config.ignored_keys:
        header += f"# These keys have no effect here: {', '.join(config.ignored_keys)}\n"
    settings = config.model_dump()
    return header + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def check_splits(config: ClusterConfig, architecture: Architecture) -> None:
    for name in SECTIONS:
        if (section := getattr(config, name)).num_instances:
            try:
                shards(architecture, section.tensor_parallel_size, section.pipeline_parallel_size)
            except SetupError as error:
                raise SetupError(f"{name}: {error}") from None


def _folder_at_hand(config: ClusterConfig) -> Path | None:
    """Where the model's config.json is, if that can be had without the network."""
    from huggingface_hub import errors, try_to_load_from_cache

    if ((folder := Path(config.model).expanduser()) / "config.json").is_file():
        return folder
    try:
        cached = try_to_load_from_cache(config.model, "config.json", revision=config.revision)
    except errors.HFValidationError:  # a folder on another host
        return None
    return Path(cached).parent if isinstance(cached, str) else None
