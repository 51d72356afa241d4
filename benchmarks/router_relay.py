"""How many tokens a second one router relays, on one core, from workers that answer at once.

    python benchmarks/router_relay.py

Every token is an event of its own, and the cost of admitting the requests is included. It needs Linux.
"""

import argparse
import statistics

import uvloop
from fake_fleet import relayed


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="in each stream")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--api", choices=["http", "grpc"], default="http", help="that the clients use")
    options = parser.parse_args()

    prompts = [f"Tell story number {number}." for number in range(options.streams)]
    async with relayed() as rig:
        costs = [await rig.stream(prompts, options.tokens, options.api) for _ in range(options.rounds)]
    tokens = options.streams * options.tokens
    print(f"{options.streams} chat streams of {options.tokens} tokens by {options.api}, median of {options.rounds}")
    print(f"{tokens / statistics.median(cost.cpu_s for cost in costs):8,.0f} tokens a second of the router's CPU time")
    print(f"{tokens / statistics.median(cost.wall_s for cost in costs):8,.0f} tokens a second by the clock")


if __name__ == "__main__":
    uvloop.run(main())
