"""The arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from kvbaton.config import ClusterConfig

Model = Annotated[
    str | None,
    typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.", show_default=False),
]
ConfigFile = Annotated[Path | None, typer.Option("--config", "-c", metavar="FILE", help="The cluster's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Sets a config key, as in max_seq_len=4096. May be repeated."),
]
Host = Annotated[str | None, typer.Option(help="The address that the API listens on.", show_default="127.0.0.1")]
Port = Annotated[int | None, typer.Option(help="The HTTP port; 0 picks a free one.", show_default="8000")]
GrpcPort = Annotated[int | None, typer.Option(help="The gRPC port; 0 picks a free one.", show_default="50051")]
Url = Annotated[str, typer.Option(envvar="KVBATON_URL", help="The server's HTTP address.")]

DEFAULT_URL = "http://127.0.0.1:8000"


def new_app() -> typer.Typer:
    # Plain help: rendering it with rich would take longer than all the rest of `--help`.
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def read_config(
    file: Path | None, overrides: list[str] | None, flags: dict[str, Any] | None = None, /, **options: Any
) -> "ClusterConfig":
    import logging

    from kvbaton.config import load_config

    config = load_config(file, overrides or (), **(flags or {}), **options)
    if config.ignored_keys:
        logging.getLogger(__name__).info("these keys have no effect here: %s", ", ".join(config.ignored_keys))
    return config
