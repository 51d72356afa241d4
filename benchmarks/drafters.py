"""What drafters gain for one stream, each beside the same cluster with none, in turns over the same prompts.

python benchmarks/drafters.py MODEL --prompts FILE '{decoding_type: NGram}' ...
"""

import argparse
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from served import served

import kvbaton
from kvbaton.text.prompt_file import read_prompts


def measure(client: kvbaton.Client, **options: object) -> Counter[str]:
    """Counts from the first token on: decoding alone."""
    pieces = [(time.perf_counter(), piece.usage) for piece in client.stream(**options)]
    (began, _), (ended, usage) = pieces[0], pieces[-1]
    return Counter(
        seconds=ended - began,
        tokens=usage.completion_tokens - 1,
        steps=len(pieces) - 1,
        proposed=usage.draft_tokens_proposed,
        accepted=usage.draft_tokens_accepted,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafters", nargs="+", metavar="DRAFTER", help="a speculative_config, in YAML")
    parser.add_argument("--prompts", type=Path, required=True, help="in any format that train-draft reads")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()

    with ExitStack() as stack:
        clients = {
            drafter: stack.enter_context(served(arguments.model, f"--set=speculative_config={drafter}"))
            for drafter in ("null", *arguments.drafters)
        }
        totals = {drafter: Counter[str]() for drafter in clients}
        for seed, prompt in enumerate(read_prompts(arguments.prompts)):
            messages = [{"role": role, "content": content} for role, content in prompt.messages]
            options = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens, "seed": seed}
            for drafter, client in clients.items():
                totals[drafter].update(measure(client, messages=messages, **options))

    speeds = {drafter: total["tokens"] / total["seconds"] for drafter, total in totals.items()}
    print("tokens/s  ratio  tokens a step  drafts accepted  speculative_config")
    for drafter, total in totals.items():
        speed, accepted = speeds[drafter], f"{total['accepted']}/{total['proposed']}"
        per_step = total["tokens"] / total["steps"]
        print(f"{speed:8.1f}  {speed / speeds['null']:5.2f}  {per_step:13.2f}  {accepted:>15}  {drafter}")


if __name__ == "__main__":
    main()
