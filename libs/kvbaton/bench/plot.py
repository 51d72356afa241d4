"""The results as a picture: how the latencies are spread at each load, and what a sweep of loads achieved."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvbaton.bench.figures import Result

_POINTS = 1000  # of one curve


def draw(results: list[Result], title: str, path: Path) -> None:
    results = sorted(results, key=_size)
    limits, rows = results[0].limits, 2 if len(results) > 1 else 1
    figure = Figure(figsize=(14, 0.4 + 3.3 * rows), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(rows, 4, squeeze=False)
    _spread(panels[0, 0], results, "ttft_ms", "Time to the first token", limits.ttft_ms)
    _spread(panels[0, 1], results, "itl_ms", "Between tokens", None)
    _spread(panels[0, 2], results, "tpot_ms", "Time per token", limits.tpot_ms)
    _spread(panels[0, 3], results, "pause_ms", "Longest pause", limits.pause_ms)
    panels[0, 0].set_ylabel("share at or below")
    if rows > 1:
        prompts, tokens, requests, share = panels[1]
        _sweep(prompts, results, "Prompt tokens a second", prompt_tokens_per_s="")
        _sweep(tokens, results, "Output tokens a second", output_tokens_per_s="")
        _sweep(requests, results, "Requests a second", requests_per_s="answered", goodput_per_s="goodput")
        requests.legend(frameon=False)
        _sweep(share, results, "Requests within the limits", share_within_limits="")
        share.axhline(limits.share, color="firebrick", linestyle="--", linewidth=1)
        _in_percent(share)
    for panel in panels.flat:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path)


def _spread(panel: Axes, results: list[Result], key: str, title: str, limit: float | None) -> None:
    shares = np.linspace(0, 1, _POINTS)
    for result, colour in zip(results, colormaps["viridis"](np.linspace(0, 0.85, len(results))), strict=True):
        if samples := result.samples_ms[key]:
            values = np.quantile(samples, shares, method="inverted_cdf")
            panel.step(values, shares, color=colour, label=str(result.load))
    if limit:
        panel.axvline(limit, color="firebrick", linestyle="--", linewidth=1, label="limit")
    panel.set(title=title, xlabel="ms")
    panel.set_xlim(left=0)
    _in_percent(panel)


def _sweep(panel: Axes, results: list[Result], title: str, **labels: str) -> None:
    for key, label in labels.items():
        values = [result.figures[key] for result in results]
        panel.plot(list(map(_size, results)), values, marker="o", label=label, clip_on=False)
    panel.set(title=title, xlabel="requests sent a second" if results[0].load.rate else "requests at once")
    panel.set_xlim(left=0)
    panel.set_ylim(bottom=0)


def _in_percent(panel: Axes) -> None:
    panel.set_ylim(0, 1.03)
    panel.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def _size(result: Result) -> float:
    return result.load.rate or result.load.concurrency or 0
