"""What each weight format gains and costs: python benchmarks/weights.py [MODEL] [--text FILE] [--only speed|perplexity]

Speed is that of one stream through a whole cluster. The clusters run side by side and take turns, so that the ratios
hold on a machine whose speed drifts. Perplexity is over windows of a text, each read from its own start.
"""

import argparse
import math
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from served import served

from kvbaton.model.hub import fetch_model
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.registry import held_bytes

SETUPS = {  # `quantization`, FP8 KV
    "bf16": (None, False),
    "fp8": ("fp8", False),
    "int8": ("int8", False),
    "int4": ("int4", False),
    "bf16, FP8 KV": (None, True),
}
QUESTION = [{"role": "user", "content": "Explain in detail how a relay race is run, and how a team trains for one."}]
WINDOW = 1024  # tokens


def report_speed(model: str, rounds: int, tokens: int) -> None:
    speeds = {name: [] for name in SETUPS}
    with ExitStack() as stack:
        clients = {}
        for name, (weights, kv) in SETUPS.items():
            settings = [
                f"quantization={weights or 'null'}",
                f"kv_cache_config={{max_tokens: {2 * WINDOW}, dtype: {'fp8' if kv else 'auto'}}}",
            ]
            clients[name] = stack.enter_context(served(model, *(f"--set={setting}" for setting in settings)))
        for _ in range(rounds):
            for name, client in clients.items():
                stream = client.stream(messages=QUESTION, temperature=0, max_tokens=tokens, ignore_eos=True)
                first, *_, last = (time.perf_counter() for _ in stream)
                speeds[name].append((tokens - 1) / (last - first))
    print(f"{'':20}tokens/s  ratio  (from the first token on; medians of {rounds} rounds)")
    for name, each in speeds.items():
        ratio = statistics.median(ours / plain for ours, plain in zip(each, speeds["bf16"], strict=True))
        print(f"{name:20}{statistics.median(each):8.1f}{ratio:7.2f}")


def logprobs(folder: Path, windows: list[list[int]], weights: str | None, kv: bool) -> np.ndarray:
    """Of each token but a window's first."""
    arch = load_architecture(folder, quantize=weights)
    cache = np.zeros((1, arch.layers, 2, arch.kv_heads, WINDOW, arch.head_dim), np.uint8 if kv else np.uint16)
    model = NativeBackend().load(folder, arch, [cache], WINDOW, lambda _: None)
    scored = []
    for window in windows:
        rows = len(window) - 1
        scored += model.forward([Span(window[:-1], 0, [[0]], rows)]).score(range(rows), window[1:], [0] * rows)
    return np.array([token.logprob for token in scored])


def report_perplexity(model: str, text: Path, most_tokens: int) -> None:
    folder = fetch_model(model)
    tokens = Vocabulary.load(folder).tokenizer.encode(text.read_text(encoding="utf-8-sig")).ids[:most_tokens]
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - 1, WINDOW)]
    results = {name: logprobs(folder, windows, *setup) for name, setup in SETUPS.items()}
    print(
        f"{'':20}perplexity  change  its standard error  mean change of a logprob  weights, MB  ({len(tokens)} tokens)"
    )
    for name, ours in results.items():
        losses = results["bf16"] - ours
        error = losses.std() / math.sqrt(len(losses))
        print(f"{name:20}{math.exp(-ours.mean()):10.3f}{math.expm1(losses.mean()):+8.2%}{error:20.2%}", end="")
        size = held_bytes(open_checkpoint(folder, load_architecture(folder, SETUPS[name][0])))
        print(f"{np.abs(losses).mean():26.3f}{size / 1e6:13.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="one in bf16")
    parser.add_argument("--only", choices=["speed", "perplexity"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=64, help="generated in each round")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "docs/architecture.md")
    parser.add_argument("--text-tokens", type=int, default=4096, help="the most that are read")
    arguments = parser.parse_args()
    if arguments.only != "perplexity":
        report_speed(arguments.model, arguments.rounds, arguments.max_tokens)
    if arguments.only != "speed":
        report_perplexity(arguments.model, arguments.text, arguments.text_tokens)


if __name__ == "__main__":
    main()
