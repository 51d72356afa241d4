"""A whole run: a warm-up, each load in turn, and the reports."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvbaton.bench import table
from kvbaton.bench.figures import Limits, Result, sustained_rate
from kvbaton.bench.load import Load, Server, apply
from kvbaton.bench.stream import TimedResponse
from kvbaton.bench.workload import Lengths, Workload
from kvbaton.setup_error import SetupError

STDOUT = Path("-")
_PICTURES = (".png", ".svg", ".pdf")
_WARM_UP = Lengths(8, 8)


@dataclass(frozen=True)
class Reports:
    json: Path | None
    plot: Path | None
    settings: dict[str, Any]  # for the JSON: enough to repeat the run

    def check(self) -> None:
        """Checks that the reports can be written, so that a long run does not fail at its end."""
        if self.plot and self.plot.suffix.lower() not in _PICTURES:
            raise SetupError(f"--plot should end in one of {', '.join(_PICTURES)}, not {self.plot.name!r}")
        for path in (self.json, self.plot):
            if path and path != STDOUT:
                with _writing(path):
                    new = not path.exists()
                    path.open("a").close()
                    if new:
                        path.unlink()


def run(server: Server, workload: Workload, loads: list[Load], limits: Limits, reports: Reports) -> None:
    small = replace(workload, prompts=_WARM_UP, long_share=0, output=_WARM_UP, requests=1)
    [first] = asyncio.run(apply(server, small, Load(concurrency=1), lambda _: None))
    if first.failure:
        raise SetupError(f"a first request to {server.url} failed: {first.failure}")

    results: list[Result] = []
    try:
        for load in loads:
            results.append(Result(load, _watch(server, workload, load), limits))
    finally:  # after Ctrl-C too, the loads that were finished are worth having
        if results:
            _report(server, results, reports)
    if not any(result.whole for result in results):
        raise SetupError("every request failed")


def _watch(server: Server, workload: Workload, load: Load) -> list[TimedResponse]:
    counts = TextColumn("{task.fields[failed]} failed")
    columns = (TextColumn(f"{load!s:>12}"), BarColumn(), MofNCompleteColumn(), counts, TimeElapsedColumn())
    # Drawing takes time from the measurement, so it is seldom done.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
        bar, failed = progress.add_task("", total=workload.requests, failed=0), 0

        def count(response: TimedResponse) -> None:
            nonlocal failed
            failed += bool(response.failure)
            progress.update(bar, advance=1, failed=failed)

        return asyncio.run(apply(server, workload, load, count))


def _report(server: Server, results: list[Result], reports: Reports) -> None:
    table.show(results, exact_lengths=bool(server.fields.get("ignore_eos")), stderr=reports.json == STDOUT)
    if reports.json:
        document = {
            "settings": reports.settings,
            "limits": asdict(results[0].limits),
            "sustained_rate": sustained_rate(results),
            "loads": [result.figures for result in results],
        }
        text = json.dumps(document, indent=2, default=str)
        if reports.json == STDOUT:
            print(text)
        else:
            with _writing(reports.json):
                reports.json.write_text(text + "\n")
    if reports.plot:
        from kvbaton.bench.plot import draw  # matplotlib takes a second to load

        with _writing(reports.plot):
            draw(results, f"{server.fields['model']} at {server.api.url}", reports.plot)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None
