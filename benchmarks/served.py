"""What the benchmarks of a whole cluster share."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import kvbaton


@contextmanager
def served(model: str, *arguments: str) -> Iterator[kvbaton.Client]:
    """A client of `kvbaton serve MODEL ARGUMENTS`, on free ports. An idle cluster takes no time from another."""
    command = [sys.executable, "-m", "kvbaton", "serve", model, "--port=0", "--grpc-port=0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            greeting = (re.match(r" +gRPC +(\S+)", line) for line in server.stdout)
            if not (address := next(filter(None, greeting), None)):
                sys.exit("kvbaton did not start")
            with kvbaton.Client(address[1]) as client:
                client.generate(prompt="Warm up.", max_tokens=4)
                yield client
        finally:
            server.terminate()
