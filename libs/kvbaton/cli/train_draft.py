"""`kvbaton train-draft`. The work needs torch and the engine, so this process is replaced by one that loads them."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from kvbaton.setup_error import SetupError


def train_draft(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    prompts: Annotated[
        Path, typer.Option(metavar="FILE", help="One prompt a line, or JSONL with prompt, messages or turns.")
    ],
    minutes: Annotated[float, typer.Option(metavar="N", help="For the whole run, earlier attempts included.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the head goes, and what resuming needs.")],
    head_type: Annotated[
        Literal["eagle3", "dspark", "dflash"], typer.Option("--type", help="The type of head.")
    ] = "eagle3",
    answers_from: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Begin with the answers of the run in DIR, of any type.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Where torch trains: cpu, cuda or cuda:N.", show_default="cuda if present")
    ] = None,
) -> None:
    """Train a draft head for a model.

    The same command resumes a run that was stopped, or with more minutes extends it.
    """
    if not 0 < minutes < math.inf:
        raise SetupError(f"--minutes must be a number above 0, not {minutes}")
    arguments = {"model": model, "prompts": str(prompts), "seconds": minutes * 60, "out": str(out), "device": device}
    arguments |= {"head_type": head_type, "answers_from": str(answers_from) if answers_from else None}
    os.execv(sys.executable, [sys.executable, "-P", "-m", "kvbaton_engine.training", json.dumps(arguments)])
