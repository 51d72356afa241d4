"""The results for a terminal: a column for each load, then what a reader should know about them."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvbaton.bench.figures import Result, sustained_rate

_LATE_MS = 50
_SPREADS = {
    "ttft_ms": ("First token (TTFT)", "p50", "p90", "p99"),
    "itl_ms": ("Between tokens (ITL)", "p50", "p90", "p99"),
    "tpot_ms": ("Per token (TPOT)", "p50", "p90"),
    "pause_ms": ("Longest pause", "p90", "max"),
}


def show(results: list[Result], *, exact_lengths: bool, stderr: bool) -> None:
    loads = (Column(str(result.load), justify="right") for result in results)
    table = Table("", "", *loads, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)

    def row(title: str, key: str, form: str) -> None:
        values = (result.figures[key] for result in results)
        table.add_row(title, "", *("-" if value is None else format(value, form) for value in values))

    row("Requests", "requests", "d")
    row("Failed", "failed", "d")
    row("Requests/s", "requests_per_s", ",.2f")
    row("Prompt tokens/s", "prompt_tokens_per_s", ",.1f")
    row("Output tokens/s", "output_tokens_per_s", ",.1f")
    for key, (title, *points) in _SPREADS.items():
        spreads = [result.figures[key] for result in results]
        for point in points if any(spreads) else ():
            cells = (f"{spread[point]:,.1f}" if spread else "-" for spread in spreads)
            table.add_row(f"{title}, ms" if point == points[0] else "", point, *cells)
    row("Within the limits", "share_within_limits", ".1%")
    row("Goodput, requests/s", "goodput_per_s", ",.2f")

    # Wide enough that no figure is ever cut short.
    console = Console(width=10_000, stderr=stderr, markup=False, highlight=False, emoji=False)
    console.print(table)
    console.print("", *_notes(results, exact_lengths), sep="\n")


def _notes(results: list[Result], exact_lengths: bool) -> Iterator[str]:
    limits = results[0].limits
    yield (
        f"The limits: {limits.ttft_ms:g} ms to the first token, {limits.tpot_ms:g} ms a token, "
        f"and no pause over {limits.pause_ms:g} ms."
    )
    if rates := [result.load.rate for result in results if result.load.rate]:
        kept = f"{limits.share * 100:g}% of requests within them"
        if (best := sustained_rate(results)) is None:
            yield f"The lowest rate did not keep {kept}."
        else:
            yield f"The highest rate that kept {kept}: {best:g}/s" + (
                ", the highest tried." if best == max(rates) else "."
            )
    for result in results:
        for failure in result.figures["failures"]:
            yield f"At {result.load}, {failure['count']} failed: {failure['cause']}"
        if (delay := result.figures["worst_send_delay_ms"]) > _LATE_MS:
            yield f"At {result.load}, this client sent requests up to {delay:.0f} ms late. Latencies include that."
    whole = [response for result in results for response in result.whole]
    if any(response.completion_tokens is None for response in whole):
        yield "The server sent no usage, so each chunk is counted as one token."
    elif exact_lengths and (short := sum(response.tokens < response.max_tokens for response in whole)):
        yield f"{short} of {len(whole)} answers ended early: the context was full, or ignore_eos had no effect."
