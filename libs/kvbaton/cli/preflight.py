"""What `serve` settles before it starts any process. `check` takes the same steps, so that the two cannot disagree."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from kvbaton.cli.ports import Ports
from kvbaton.config import ClusterConfig, SpeculativeConfig, WorkerConfig
from kvbaton.config.resolve import SECTIONS
from kvbaton.model.sharding import shards
from kvbaton.net.credentials import CLUSTER_SECRET, Keys, cluster_tls
from kvbaton.net.rpc import Access, join_address, public_access
from kvbaton.runtime.launch import socket_path, split_address
from kvbaton.setup_error import SetupError
from kvbaton.text.chat_template import ChatTemplate

Fetch = Callable[[str, str | None], Path]  # from a model's name and revision to its folder


def check_settings(config: ClusterConfig) -> Access:
    """The checks that need no model. Returns who may call the router."""
    access = public_access()
    access.check_host(config.hostname)
    # A bad key, certificate or folder is reported once, not by every child.
    cluster_tls()
    Keys.read(CLUSTER_SECRET)
    socket_path("any")
    if config.chat_template:
        ChatTemplate.given(config.chat_template)
    return access


def why_not_on_one_host(config: ClusterConfig) -> str:
    """The reason that `serve` cannot run this cluster, or "" if it can."""
    for name, section in _sections(config).items():
        if section.num_hosts > 1:
            return (
                f"{name}.num_hosts is {section.num_hosts}, but serve runs on one host: "
                "start the roles one at a time, or use the chart"
            )
    return ""


def with_addresses(config: ClusterConfig, ports: Ports) -> ClusterConfig:
    changes: dict[str, object] = {
        "port": ports.claim(config.hostname, config.port, "--host or --port"),
        "grpc_port": ports.claim(config.hostname, config.grpc_port, "--grpc-port"),
    }
    for name in SECTIONS:
        section: WorkerConfig = getattr(config, name)
        wanted = [split_address(url) for url in section.urls] or [("127.0.0.1", 0)] * section.num_instances
        urls = tuple(join_address(host, ports.claim(host, port, f"{name}.urls")) for host, port in wanted)
        changes[name] = section.model_copy(update={"urls": urls})
    return config.model_copy(update=changes)


def check_models(config: ClusterConfig, fetch: Fetch) -> None:
    """Checks the config against the models' config.json files, before their weights are downloaded."""
    from kvbaton_engine.models.registry import load_architecture  # here, so that a router never loads the engine

    architecture = load_architecture(fetch(config.model, config.revision))
    for name, section in _sections(config).items():
        try:
            shards(architecture, *section.parallel_sizes)
            architecture.context(section.max_seq_len)
        except SetupError as error:
            raise SetupError(f"{name}: {error}") from None
    for drafter in dict.fromkeys(section.speculative_config for section in _sections(config).values()):
        if drafter and drafter.speculative_model and drafter.decoding_type == "DraftTarget":
            load_architecture(fetch(drafter.speculative_model, None))
        if drafter and drafter.decoding_type == "MTP" and not (drafter.speculative_model or architecture.mtp_layers):
            raise SetupError(f"decoding_type MTP needs a next-token layer, and {config.model} declares none")


def with_folders(config: ClusterConfig, fetch: Fetch) -> ClusterConfig:
    """Names each model by its folder, so that no child needs the hub, and a restarted one gets the same revision."""

    @cache  # both sections usually have the same one
    def with_folder(drafter: SpeculativeConfig) -> SpeculativeConfig:
        if not drafter.has_model or drafter.speculative_model is None:
            return drafter
        return drafter.model_copy(update={"speculative_model": str(fetch(drafter.speculative_model, None))})

    changes: dict[str, object] = {"revision": None, "served_model_name": tuple(config.model_names)}
    for name, section in _sections(config).items():
        if section.speculative_config:
            changes[name] = section.model_copy(update={"speculative_config": with_folder(section.speculative_config)})
    return config.model_copy(update=changes | {"model": str(fetch(config.model, config.revision))})


def _sections(config: ClusterConfig) -> dict[str, WorkerConfig]:
    """The sections that have workers."""
    return {name: section for name in SECTIONS if (section := getattr(config, name)).num_instances}
