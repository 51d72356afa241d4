"""The process of a rank other than 0. Only its worker starts it."""

from argparse import ArgumentParser

from kvbaton.runtime import process


def start(control: int) -> process.Main:
    from multiprocessing.connection import Connection

    from kvbaton_engine.ranks.follower import follow

    return follow(Connection(control))


if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("--control", type=int, required=True)
    parser.add_argument("--lifeline", type=int, required=True)
    arguments = parser.parse_args()
    process.run(arguments.name, lambda: start(arguments.control), arguments.lifeline)
