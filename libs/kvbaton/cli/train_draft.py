"""The command line of `kvbaton train-draft`. The work is the engine's, whose entry point passes in its `start`."""

import logging
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from kvbaton.cli.options import new_app
from kvbaton.runtime import process
from kvbaton.setup_error import SetupError

SUMMARY = "Train an EAGLE-3 head for a model."


def register(app: typer.Typer) -> None:
    passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}

    @app.command("train-draft", help=SUMMARY, add_help_option=False, context_settings=passed_on)
    def become(context: typer.Context) -> None:
        os.execv(sys.executable, [sys.executable, "-P", "-m", "kvbaton_engine.speculative.training", *context.args])


def parse_and_run(start: Callable[[str, Path, float, Path, str | None], None]) -> None:
    app = new_app()

    @app.command(
        help=f"{SUMMARY}\n\nThe same command resumes a run that was stopped, or with more minutes extends it.",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    def command(
        model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
        prompts: Annotated[
            Path, typer.Option(metavar="FILE", help="One prompt a line, or JSONL with prompt, messages or turns.")
        ],
        minutes: Annotated[float, typer.Option(metavar="N", help="For the whole run, earlier attempts included.")],
        out: Annotated[Path, typer.Option(metavar="DIR", help="Where the head goes, and what resuming needs.")],
        device: Annotated[
            str | None, typer.Option(help="Where torch trains: cpu, cuda or cuda:N.", show_default="cuda if present")
        ] = None,
    ) -> None:
        if not 0 < minutes < math.inf:
            raise SetupError(f"--minutes must be a number above 0, not {minutes}")
        try:
            start(model, prompts, minutes, out, device)
        except KeyboardInterrupt:
            print("kvbaton: stopped; the same command resumes the run", file=sys.stderr)
            raise

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("kvbaton", "kvbaton_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        app(prog_name="kvbaton train-draft")
    except SetupError as error:
        process.show_error(error)
        sys.exit(1)
