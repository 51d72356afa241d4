"""What drafters gain or cost, each beside the same cluster with none, in turns over the same prompts.

python benchmarks/drafters.py MODEL --prompts FILE '{decoding_type: NGram}' ...
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from served import served

import kvbaton
from kvbaton.text.prompt_file import read_prompts

NONE = "null"
POOL = "--set=kv_cache_config.max_tokens=16384"  # the clusters share one machine's memory


def measure(client: kvbaton.Client, requests: Sequence[dict[str, object]]) -> Counter[str]:
    """Sends the requests at once, and counts from the first token of any to the last."""

    def timed_pieces(options: dict[str, object]) -> list[tuple[float, kvbaton.Result]]:
        return [(time.perf_counter(), piece) for piece in client.stream(**options)]

    with ThreadPoolExecutor(len(requests)) as threads:
        answers = list(threads.map(timed_pieces, requests))
    usages = [pieces[-1][1].usage for pieces in answers]
    return Counter(
        seconds=max(pieces[-1][0] for pieces in answers) - min(pieces[0][0] for pieces in answers),
        tokens=sum(usage.completion_tokens - 1 for usage in usages),
        proposed=sum(usage.draft_tokens_proposed for usage in usages),
        accepted=sum(usage.draft_tokens_accepted for usage in usages),
    )


def report(turns: dict[str, list[Counter[str]]]) -> None:
    def speed(counts: Counter[str]) -> float:
        return counts["tokens"] / counts["seconds"]

    print("tokens/s  ratio  least, median, most of a turn  tokens a step  drafts accepted  speculative_config")
    for drafter, own in turns.items():
        total, plain = sum(own, Counter()), sum(turns[NONE], Counter())
        ratios = [speed(a) / speed(b) for a, b in zip(own, turns[NONE], strict=True) if a["tokens"] and b["tokens"]]
        spread = f"{min(ratios):.3f}, {statistics.median(ratios):.3f}, {max(ratios):.3f}"
        per_step = total["tokens"] / (total["tokens"] - total["accepted"])
        accepted = f"{total['accepted']}/{total['proposed']}"
        ratio = speed(total) / speed(plain)
        print(f"{speed(total):8.1f}  {ratio:5.3f}  {spread:>29}  {per_step:13.2f}  {accepted:>15}  {drafter}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafters", nargs="+", metavar="DRAFTER", help="a speculative_config, in YAML")
    parser.add_argument("--prompts", type=Path, required=True, help="in any format that train-draft reads")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--streams", type=int, default=1, help="above 1, all run to --max-tokens, so none ends early")
    parser.add_argument("--rounds", type=int, default=1, help="over all the prompts")
    parser.add_argument("--warm-up", action="store_true", help="first a round that is not counted, to fill the caches")
    arguments = parser.parse_args()

    streams = arguments.streams
    options = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens, "ignore_eos": streams > 1}
    requests = [
        options | {"seed": seed, "messages": [{"role": role, "content": content} for role, content in prompt.messages]}
        for seed, prompt in enumerate(read_prompts(arguments.prompts))
    ]
    if not 1 <= streams <= len(requests) or arguments.rounds < 1:
        parser.error(f"--streams must be from 1 to the {len(requests)} prompts, and --rounds at least 1")
    groups = [requests[end - streams : end] for end in range(streams, len(requests) + 1, streams)]

    with ExitStack() as stack:
        clients = {
            drafter: stack.enter_context(served(arguments.model, POOL, f"--set=speculative_config={drafter}"))
            for drafter in (NONE, *arguments.drafters)
        }
        turns: dict[str, list[Counter[str]]] = {drafter: [] for drafter in clients}
        order = list(clients)
        for group in groups * (arguments.warm_up + arguments.rounds):
            for drafter in order:
                turns[drafter].append(measure(clients[drafter], group))
            order.reverse()  # so that a drift in the machine's speed favours none
    report({drafter: own[arguments.warm_up * len(groups) :] for drafter, own in turns.items()})


if __name__ == "__main__":
    main()
