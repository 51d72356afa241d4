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
    """An LLM server that runs prefill and decode in separate processes, and gives the same answer under any load.

    Start with `kvbaton serve`, and then run `kvbaton chat` in another terminal.
    """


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
    """Serve a model on this machine.

    By default this starts a router (the API), a ctx worker (prefill), a gen worker (decode), and beside each worker a
    sidecar, which copies the KV cache between them.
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
    """Check a config and its model, without starting anything.

    Prints the error that `serve` would give, or else every setting, as a config file.
    """
    import logging

    from kvbaton.cli.check import check
    from kvbaton.runtime.logs import start_logging

    start_logging("check")
    logging.disable(logging.INFO)  # the roles would log that they are starting
    options = {"model": model, "hostname": host, "port": port, "grpc_port": grpc_port}
    print(check(read_config(file, overrides, flags_of(context), **options)), end="")


@app.command(cls=TakesVllmFlags)
def doctor(context: typer.Context, model: Model = None, file: ConfigFile = None, overrides: Overrides = None) -> None:
    """Test this machine's kernels and KV transfer.

    Prints a line for each check, with the transfer's path and bandwidth. Exits with 1 if answers would not be exact
    here, or if workers could not copy the KV cache to each other.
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
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show a running server's workers."""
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
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in each answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answers repeatable.")] = None,
) -> None:
    """Chat with a running server."""
    from kvbaton.cli.chat import chat

    chat(url, message, system, {"temperature": temperature, "max_tokens": max_tokens, "seed": seed})


@app.command()
def verify(
    url: Url = DEFAULT_URL,
    crowd: Annotated[int, typer.Option(min=0, max=1024, help="How many other requests to send at once.")] = 24,
    max_tokens: Annotated[int, typer.Option(min=1, help="The tokens in each answer.")] = 24,
) -> None:
    """Test that a running server's answers are exact.

    Repeats test prompts alone and among other requests, with a cold cache and a warm one. Exits with 1 if any token or
    logprob differs, or if the prompts missed a part of the cluster, such as a worker or the drafter.
    """
    from kvbaton.cli.verify import verify

    if not verify(url, crowd, max_tokens):
        raise typer.Exit(1)


app.command()(bench.bench)
app.command(cls=TakesVllmFlags)(run_batch.run_batch)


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
