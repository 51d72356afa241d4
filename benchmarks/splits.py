"""What splitting one worker gains or costs, beside the same worker unsplit, in turns.

Each rank gets one thread, so a ratio above 1 is work that ranks really did at the same time.

python benchmarks/splits.py MODEL pipeline_parallel_size=2 tensor_parallel_size=3 ...
"""

import argparse
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from served import served

import kvbaton

# Requests at once, and each one's prompt and output in tokens.
LOADS = {"prefill": (1, 1024, 1), "32 streams": (32, 1, 16), "1 stream": (1, 1, 16)}
SETTINGS = ("context_servers.num_instances=0", "max_num_tokens=64", "kv_cache_config.max_tokens=8192")


def tokens_per_second(client: kvbaton.Client, requests: int, prompt: int, output: int) -> float:
    prompts = [random.choices(range(100, 10_000), k=prompt) for _ in range(requests)]
    began = time.perf_counter()
    with ThreadPoolExecutor(requests) as threads:
        list(threads.map(lambda tokens: client.generate(tokens=tokens, max_tokens=output, ignore_eos=True), prompts))
    return requests * max(prompt, output) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("splits", nargs="+", metavar="SPLIT", help="KEY=VALUE, or several with commas between")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    os.environ["KVBATON_THREADS"] = "1"
    with ExitStack() as stack:
        clients = {
            split: stack.enter_context(served(arguments.model, *(f"--set={s}" for s in (*SETTINGS, *split.split(",")))))
            for split in ("tensor_parallel_size=1", *arguments.splits)
        }
        print("load        tokens/s  ratio  split")
        for name, load in LOADS.items():
            rounds = [
                [tokens_per_second(client, *load) for client in clients.values()] for _ in range(arguments.rounds)
            ]
            speeds = [statistics.median(column) for column in zip(*rounds, strict=True)]
            for split, speed in zip(clients, speeds, strict=True):
                print(f"{name:10}  {speed:8.1f}  {speed / speeds[0]:5.2f}  {split}")


if __name__ == "__main__":
    main()
