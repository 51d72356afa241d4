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
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")],
    prompts: Annotated[
        Path, typer.Option(metavar="FILE", help="One prompt a line, or JSONL with prompt, messages or turns.")
    ],
    minutes: Annotated[float, typer.Option(metavar="N", help="The run's time, with earlier attempts.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write the head to.")],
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
    """Train a draft head for speculative decoding.

    A head is a small network that guesses the model's next tokens. If a run is stopped, the same command continues it,
    and a larger --minutes extends a finished one.
    """
    if not 0 < minutes < math.inf:
        raise SetupError(f"--minutes must be a number above 0, not {minutes}")
    arguments = {"model": model, "prompts": str(prompts), "seconds": minutes * 60, "out": str(out), "device": device}
    arguments |= {"head_type": head_type, "answers_from": str(answers_from) if answers_from else None}
    os.execv(sys.executable, [sys.executable, "-P", "-m", "kvbaton_engine.training", json.dumps(arguments)])
