"""`kvbaton check`."""

import yaml

from kvbaton.chat_template import ChatTemplate
from kvbaton.config import ClusterConfig


def describe(config: ClusterConfig) -> str:
    """Every setting, defaults included, as a config file that means the same."""
    if config.chat_template:
        ChatTemplate.given(config.chat_template)
    ctx, gen = config.context_servers.num_instances, config.generation_servers.num_instances
    header = f"# Valid: a router, {ctx} ctx and {gen} gen.\n"
    if config.ignored_keys:
        header += f"# These keys have no effect here: {', '.join(config.ignored_keys)}\n"
    settings = config.model_dump()
    return header + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
