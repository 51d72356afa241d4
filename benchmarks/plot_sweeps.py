"""Draws several servers' `kvbaton bench --rate ... --json` sweeps of one load in one picture.

python benchmarks/plot_sweeps.py sweep.png kvbaton.json vLLM.json    # each file's name is its label
"""

import argparse
import json
from pathlib import Path

from matplotlib import ticker
from matplotlib.figure import Figure

LATENCIES = {"ttft_ms": "First token", "tpot_ms": "Time per token", "pause_ms": "Longest pause"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("sweeps", type=Path, nargs="+")
    arguments = parser.parse_args()
    sweeps = {path.stem: json.loads(path.read_text()) for path in arguments.sweeps}
    limits = next(iter(sweeps.values()))["limits"]

    figure = Figure(figsize=(12, 3.2), dpi=100, layout="constrained")
    share, *panels = figure.subplots(1, 1 + len(LATENCIES), sharex=True)
    for name, sweep in sweeps.items():
        results = sweep["loads"]
        rates = [result["rate"] for result in results]
        share.plot(rates, [result["share_within_limits"] for result in results], marker="o", label=name)
        for panel, key in zip(panels, LATENCIES, strict=True):
            panel.plot(rates, [result[key]["p90"] for result in results], marker="o")

    share.set(title="Requests within all three limits", ylim=(-0.03, 1.03))
    share.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    for panel, (key, title) in zip(panels, LATENCIES.items(), strict=True):
        panel.set(title=f"{title}, p90 in ms", ylim=(0, 3 * limits[key]))
    for panel, key in zip((share, *panels), ("share", *LATENCIES), strict=True):
        panel.axhline(limits[key], color="grey", linestyle="--", linewidth=1, label="limit")
        panel.set(xlabel="requests sent a second", xlim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*share.get_legend_handles_labels(), loc="outside upper center", ncols=len(sweeps) + 1, frameon=False)
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
