"""`make fuzz`: atheris searches each parser's inputs, guided by coverage, for one that breaks its properties.

The inputs that reach new code are kept in build/fuzz, and the next run starts from them. One that fails is saved there
too. Once its fault is fixed, add it to FOUND in test_properties.py.
"""

import argparse
import hashlib
import logging
import os
import random
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import atheris

OURS = ["kvbaton", "kvbaton_engine", "kvbaton_router"]
with atheris.instrument_imports(include=OURS) if "--here" in sys.argv else nullcontext():
    from support.fuzzing import TARGETS

FOLDER = Path("build/fuzz")
LONGEST_INPUT, LONGEST_TRY_S = 4096, 20


def fuzz(name, seconds):
    """libFuzzer ends the process."""
    target, corpus = TARGETS[name], FOLDER / name
    corpus.mkdir(parents=True, exist_ok=True)
    logging.disable()
    for seed in target.seeds:
        target.check(seed)  # what it loads on first use takes none of the time
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    def mutate(data, most, seed):
        rng = random.Random(seed)
        return target.mutate(data, rng)[:most] if rng.random() < 0.6 else atheris.Mutate(data, most)

    flags = [f"-max_total_time={seconds}", f"-max_len={LONGEST_INPUT}", f"-timeout={LONGEST_TRY_S}"]
    atheris.Setup([name, *flags, f"-artifact_prefix={corpus}-", str(corpus)], target.check, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--here", action="store_true", help="fuzz the first in this process, and show libFuzzer's log")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if options.here:
        fuzz(options.only[0], options.seconds)
    failed = 0
    for name in options.only:
        command = [sys.executable, __file__, "--here", "--only", name, "--seconds", str(options.seconds)]
        run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        lines = [line[:200] for line in run.stdout.splitlines() if not line.startswith(("INFO", "WARNING"))]
        if run.returncode:
            failed += 1
            report = [line for line in lines if not line.startswith("#")]
            print(f"{name:20} FAILED", *report[:4], *report[4:][-30:], sep="\n    ", flush=True)
        else:
            print(f"{name:20}", next(line for line in lines if "DONE" in line), flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
