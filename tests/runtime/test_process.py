"""How a process ends while it is still importing."""

import signal
import subprocess
import sys

import pytest

# Process 1 is deaf to a signal that has no handler. To be it takes a namespace, so this one is made as deaf.
AS_PROCESS_1 = """
import os, signal, sys
from kvbaton.runtime import process

def start():
    if callable(signal.getsignal(number := int(sys.argv[1]))):
        signal.raise_signal(number)
    sys.exit("it went on starting")

os.getpid = lambda: 1
process.run("gen", start)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_container_s_first_process_can_be_stopped_while_it_imports(number):
    done = subprocess.run([sys.executable, "-c", AS_PROCESS_1, str(number.value)], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (128 + number, b"")
