"""A run from start to end: read the input, find what is already answered, send the rest, and sort the rows."""

import asyncio
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from kvbaton.config import ClusterConfig
from kvbaton.net.http_client import Api
from kvbaton.offline.batch.index import Index
from kvbaton.offline.batch.lines import Line, read_lines
from kvbaton.offline.batch.output import Output
from kvbaton.offline.batch.rows import Json, fingerprint_of
from kvbaton.offline.batch.sender import Sender
from kvbaton.offline.private_cluster import PrivateCluster
from kvbaton.setup_error import SetupError

_REMOTE_CONCURRENCY = 128  # twice the default max_batch_size


@dataclass(frozen=True)
class Remote:
    """A server that is already running."""

    url: str
    model: str | None = None  # which it must serve


@dataclass(frozen=True)
class Batch:
    input: Path
    output: Path
    seed: int = 0
    concurrency: int | None = None
    mix_fingerprints: bool = False


def run_batch(batch: Batch, server: ClusterConfig | Remote) -> None:
    """Both files are checked before a cluster is started, and the output is not changed until the server is checked."""
    with _explaining_disk_errors(batch), ExitStack() as stack:
        index = stack.enter_context(closing(Index()))
        _read_input(batch, index)
        if batch.output.exists() and batch.output.samefile(batch.input):
            raise SetupError(f"{batch.output} is the input; give -o another name for the results")
        output = stack.enter_context(closing(Output(batch.output, index)))
        output.read_earlier_rows()

        if isinstance(server, Remote):
            api, concurrency = _connect(server), _REMOTE_CONCURRENCY
        else:
            _say(f"Starting {server.model}")
            cluster = stack.enter_context(PrivateCluster(server))
            api, concurrency = Api(cluster.url, cluster.api_key), cluster.concurrency
        if output.kept and not batch.mix_fingerprints:
            _check_fingerprint(_current_fingerprint(api), output)

        output.rewrite()
        summary = _answer(index, output, api, batch.concurrency or concurrency, batch.mix_fingerprints)
        output.rewrite()
    _say(summary)


def _read_input(batch: Batch, index: Index) -> None:
    index.add_lines(read_lines(batch.input, batch.seed))
    if not index.lines:
        raise SetupError(f"{batch.input} has no requests")
    if not index.has_json():  # the whole file is of another kind, so a row for each line would help nobody
        first = next(index.unanswered())
        hint = "A batch has one JSON object on each line, and no array around them"
        raise SetupError(f"{batch.input}:{first.number}: {first.error_message}. {hint}")


def _connect(server: Remote) -> Api:
    api = Api(server.url)
    names = [model["id"] for model in api.get("/v1/models")["data"]]
    if server.model and server.model not in names:
        raise SetupError(f"{api.url} serves {', '.join(names)}, not {server.model}")
    return api


def _current_fingerprint(api: Api) -> str:
    """Only an answer carries the server's fingerprint, so this asks for one token."""
    return api.post("/v1/completions", {"prompt": "Hello", "max_tokens": 1}).get("system_fingerprint") or ""


def _check_fingerprint(now: str, output: Output) -> None:
    if output.fingerprints and now not in output.fingerprints:
        raise SetupError(
            f"the answers in {output.path} came from another model, other settings or another chat template "
            f"(system_fingerprint {min(output.fingerprints)}, and now {now}), so the file is left as it is; "
            "give -o another name, or add --mix-fingerprints to keep them and go on"
        )


def _answer(index: Index, output: Output, api: Api, concurrency: int, mix_fingerprints: bool) -> str:
    """Gives every line a row, and returns a summary."""
    errors, first_error = 0, (0, "")

    def on_row(line: Line, row: Json) -> None:
        nonlocal errors, first_error
        # Without a restart, a new fingerprint is no reason to stop: a template that writes the date changes it daily.
        if sender.was_interrupted and not row["error"] and not mix_fingerprints:
            _check_fingerprint(fingerprint_of(row), output)
        output.append(line.number, row)
        if row["error"]:
            error = (line.number, row["error"]["message"])
            errors, first_error = errors + 1, min(first_error, error) if errors else error
            bar.set_postfix(errors=errors, refresh=False)
        bar.update()

    sender, began = Sender(api), time.monotonic()
    every_s = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every update
    with tqdm(total=index.lines, initial=output.kept, unit="line", mininterval=every_s, miniters=1, smoothing=0) as bar:
        asyncio.run(sender.send_all(index.unanswered(), concurrency, on_row))
    seconds = time.monotonic() - began

    summary = f"{output.path} has {index.lines:,} rows"
    summary += f", of which {output.kept:,} were already there." if output.kept else "."
    if sender.prompt_tokens:
        summary += (
            f"\n{sender.prompt_tokens:,} prompt tokens ({sender.cached_tokens:,} cached) and "
            f"{sender.output_tokens:,} output tokens in {seconds:.1f} s: "
            f"{sender.output_tokens / seconds:,.1f} output tokens/s."
        )
    if len(output.fingerprints) > 1:
        summary += f"\nThe answers have {len(output.fingerprints)} different values of system_fingerprint."
    if errors:
        summary += f"\nRows with an error: {errors:,}. The first is for line {first_error[0]}: {first_error[1]!r}"
    return summary


@contextmanager
def _explaining_disk_errors(batch: Batch) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {error.filename or batch.output}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise SetupError(f"cannot keep a copy of {batch.input} in the temporary folder: {error}; set TMPDIR") from None


def _say(text: str) -> None:
    print(text, file=sys.stderr)
