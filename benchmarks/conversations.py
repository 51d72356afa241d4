"""What reading KV from peers gains in conversations, and what it costs when nothing hits.

Two clusters split every request and take turns. One has `peer_reads: never`, so its ctx computes each answer again.

python benchmarks/conversations.py MODEL
"""

import argparse
import random
import statistics
import time
from contextlib import ExitStack

from served import served

import kvbaton

SETTINGS = ("conditional_disagg_config.max_local_prefill_length=0", "kv_cache_config.max_tokens=16384")
QUESTION, ANSWER, COLD_PROMPT, COLD_ANSWER = 20, 300, 96, 4  # in tokens


def new_tokens(count: int) -> list[int]:
    return random.choices(range(100, 1000), k=count)


def timed(client: kvbaton.Client, prompt: list[int], max_tokens: int) -> tuple[float, float, list[int]]:
    """Seconds to the first token and to the last, and the answer."""
    began, first, answer = time.perf_counter(), 0.0, []
    for piece in client.stream(tokens=prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True):
        answer += [token for choice in piece.choices for token in choice.token_ids]
        if answer and not first:
            first = time.perf_counter() - began
    return first, time.perf_counter() - began, answer


def converse(clients: list[kvbaton.Client], turns: int) -> None:
    history = new_tokens(QUESTION)
    for turn in range(1, turns + 1):
        (never, _, answer), (auto, _, same) = (timed(c, history, ANSWER if turn < turns else 2) for c in clients)
        if answer != same:
            raise SystemExit("the two clusters gave different answers")
        print(f"turn {turn}, {len(history):5} tokens {1000 * never:9.1f} {1000 * auto:9.1f} {auto / never:7.3f}")
        history += answer + new_tokens(QUESTION)


def miss(clients: list[kvbaton.Client], rounds: int) -> None:
    """Each round sends both clusters one new prompt, and they take turns to go first."""
    pairs = []
    for number in range(rounds):
        prompt, order = new_tokens(COLD_PROMPT), 1 if number % 2 else -1
        pairs.append([timed(client, prompt, COLD_ANSWER)[1] for client in clients[::order]][::order])
    never, auto = (statistics.median(column) for column in zip(*pairs, strict=True))
    ratio = statistics.median(auto / never for never, auto in pairs)
    print(f"no hits, whole answer {1000 * never:8.1f} {1000 * auto:9.1f} {ratio:7.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=40, help="of prompts that hit nothing")
    arguments = parser.parse_args()

    with ExitStack() as stack:
        clients = [
            stack.enter_context(served(arguments.model, *(f"--set={s}" for s in (*SETTINGS, f"peer_reads={mode}"))))
            for mode in ("never", "auto")
        ]
        print("ms to the first token     never      auto   ratio")
        converse(clients, arguments.turns)
        miss(clients, arguments.rounds)


if __name__ == "__main__":
    main()
