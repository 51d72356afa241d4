"""The `kvbaton` command. Each command imports its own module when it runs, so that `--help` answers at once."""

import io
import os
import sys
from typing import Annotated

import typer

from kvbaton.cli import bench, roles, run_batch, train_draft
from kvbaton.cli.options import (
    DEFAULT_URL,
    ConfigFile,
    GrpcPort,
    Host,
    Model,
    Overrides,
    Port,
    Url,
    new_app,
    read_config,
)
from kvbaton.cli.vllm_flags import TakesVllmFlags, flags_of
from kvbaton.runtime import process
from kvbaton.runtime.launch import role_command
from kvbaton.setup_error import SetupError

app = new_app()


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("kvbaton", version("kvbaton"))
        raise typer.Exit


@app.callback(no_args_is_help=True)
def kvbaton(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A disaggregated LLM server whose split cannot be seen in the answer."""


@app.command(cls=TakesVllmFlags)
def serve(
    context: typer.Context,
    model: Model = None,
    file: ConfigFile = None,
    overrides: Overrides = None,
    host: Host = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
) -> None:
    """Run a whole cluster on this host.

    By default that is a router, a ctx worker, a gen worker and a sidecar for each worker. Port 0 picks a free one.
    """

    def start() -> process.Main:
        from kvbaton.cli.serve import serve

        options = {"model": model, "hostname": host, "port": port, "grpc_port": grpc_port}
        return serve(read_config(file, overrides, flags_of(context), **options))

    process.run("serve", start)


@app.command(cls=TakesVllmFlags)
def check(
    context: typer.Context,
    model: Model = None,
    file: ConfigFile = None,
    overrides: Overrides = None,
    host: Host = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
) -> None:
    """Say what `serve` would say of a config, without loading weights.

    If it would start, prints the cluster that the config describes. The output is itself a config file.
    """
    import logging

    from kvbaton.cli.check import check
    from kvbaton.runtime.logs import start_logging

    start_logging("check")
    logging.disable(logging.INFO)  # the roles would tell of a start that is not happening
    options = {"model": model, "hostname": host, "port": port, "grpc_port": grpc_port}
    print(check(read_config(file, overrides, flags_of(context), **options)), end="")


@app.command(cls=TakesVllmFlags)
def doctor(context: typer.Context, model: Model = None, file: ConfigFile = None, overrides: Overrides = None) -> None:
    """Check this host: its kernels on a model's own shapes, and a real transfer of KV.

    Prints a line for each check, with the transfer's path and bandwidth. Exits with 1 if a worker could not keep its
    answers exact here, or could not hand off.
    """

    def start() -> process.Main:
        from kvbaton.cli.doctor import doctor

        return doctor(read_config(file, overrides, flags_of(context), model=model))

    os.environ.setdefault("KVBATON_LOG_LEVEL", "warning")  # for its sidecars too
    process.run("doctor", start)


@app.command()
def status(
    url: Url = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /cluster_info, one line for each reading.")] = False,
) -> None:
    """Show a live cluster's workers."""
    from kvbaton.cli.status import status

    status(url, watch=watch, as_json=as_json)


@app.command()
def chat(
    message: Annotated[
        str | None, typer.Argument(metavar="MESSAGE", help="Ask just this, then exit.", show_default=False)
    ] = None,
    url: Url = DEFAULT_URL,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="the model's")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The limit of each answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answers repeatable.")] = None,
) -> None:
    """Chat with a live cluster in the terminal."""
    from kvbaton.cli.chat import chat

    chat(url, message, system, {"temperature": temperature, "max_tokens": max_tokens, "seed": seed})


@app.command()
def verify(
    url: Url = DEFAULT_URL,
    crowd: Annotated[int, typer.Option(min=0, max=1024, help="Other requests sent along with the probes.")] = 24,
    max_tokens: Annotated[int, typer.Option(min=1, help="The length of each answer.")] = 24,
) -> None:
    """Check that a live cluster's answers never differ by a bit.

    Sends greedy and seeded probes alone, warm and in a crowd. Exits with 1 if any token or logprob differs, or if the
    probes did not cross every part of the cluster: each worker, the handoff, the drafter and the prefix cache.
    """
    from kvbaton.cli.verify import verify

    if not verify(url, crowd, max_tokens):
        raise typer.Exit(1)


app.command()(bench.bench)
app.command()(run_batch.run_batch)


@app.command(hidden=True)
def private_cluster(lifeline: Annotated[int, typer.Option()], overrides: Overrides = None) -> None:
    """`serve`, as `kvbaton.LLM` and `run-batch` start it."""

    def start() -> process.Main:
        from kvbaton.cli.serve import serve
        from kvbaton.offline.private_cluster import report_ready

        return serve(read_config(None, overrides), lambda config: report_ready(lifeline, config))

    process.run("serve", start, lifeline)


def _add_role(role: str, summary: str) -> None:
    passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}

    @app.command(role, help=summary, add_help_option=False, context_settings=passed_on)
    def become(context: typer.Context) -> None:
        command = [*role_command(role), *context.args]
        os.execv(command[0], command)


for _role, _summary in roles.SUMMARIES.items():
    _add_role(_role, _summary)
app.command()(train_draft.train_draft)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character of a name or an answer
    try:
        app(prog_name="kvbaton")
    except SetupError as error:
        process.show_error(error)
        sys.exit(1)
