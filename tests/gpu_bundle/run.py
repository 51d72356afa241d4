#!/usr/bin/env python3
"""Installs kvbaton from this bundle, with no network, and tests it on this host's GPU.

    python3 run.py [STAGE]... [--out FOLDER] [--work FOLDER] [--cpu]

Run it with the Python that has torch. Each stage ends within 8 minutes, and writes STAGE.log as it goes; summary.txt
has a line for each. The install and the checkpoint are made when first needed, and kept in the work folder.
"""

import argparse
import os
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
import venv
from contextlib import suppress
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
STAGE_SECONDS = 470
CLEAN_UP_SECONDS = 8

# The host has no xgrammar, and no published model. A GPU's pool ends with its sidecar, so no worker outlives one there.
_LEFT_OUT = "not xgrammar and not a_real_model and not (outlive_a_fault and sidecar)"
_PYTEST = f"python -m pytest -v -rs --tb=short -p no:cacheprovider -k '{_LEFT_OUT}'"
_SIDE_BY_SIDE = f"{_PYTEST} -n $JOBS --dist=loadgroup --no-loadscope-reorder"

# Shell commands, most telling first. $MODEL is a random checkpoint of Qwen3-8B's shape.
STAGES = {
    "doctor": ["kvbaton doctor $MODEL"],
    "exactness": [f"{_PYTEST} tests/gpu_bundle/full_size.py"],
    "speed": [
        "python benchmarks/cuda_backend.py $MODEL --device $DEVICE",
        "KVBATON_LOG_LEVEL=warning python benchmarks/overheads.py handoff --model $MODEL --prompt-tokens 8000",
    ],
    "kernels": [f"{_SIDE_BY_SIDE} tests/gpu tests/engine/backends/cuda"],
    "handoffs": [f"{_SIDE_BY_SIDE} tests/regressions tests/handoff tests/failures/test_failover.py"],
    "drafters": [f"{_SIDE_BY_SIDE} tests/engine/speculative tests/engine/ranks/test_split_clusters.py"],
}


class Host:
    def __init__(self, work, cpu):
        self.source, self.venv, self.model = work / "source", work / "venv", work / ("tiny" if cpu else "qwen3-8b")
        self.env = os.environ | {
            "PATH": os.pathsep.join([str(self.venv / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "KVBATON_BACKEND": "native" if cpu else "cuda",
            "KVBATON_CACHE": str(work / "cache"),
            "DEVICE": "cpu" if cpu else "cuda",
            "MODEL": str(self.model),
            "TRITON_INTERPRET": "1" if cpu else "0",
            "JOBS": "2" if cpu else "6",
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "UCX_NET_DEVICES": "lo",
        }

    def set_up(self):
        """The commands that are still needed before any stage."""
        source, installed = BUNDLE / "source.tar.gz", self.venv / "installed.tar.gz"
        if not installed.exists() or installed.read_bytes() != source.read_bytes():  # or a mended bundle would not run
            self._unpack()
            install = "python -m pip install --no-index --no-deps --no-compile --ignore-installed --quiet"
            yield f"{install} '{BUNDLE}'/wheels/*.whl && {install} --no-build-isolation ."
            shutil.copy(source, installed)  # only reached if that has succeeded
        if not self.model.exists():
            yield f"PYTHONPATH=tests python tests/gpu_bundle/checkpoint.py {self.model.name} $MODEL"

    def run(self, command, log, deadline):
        """Returns the exit status, or None if time ran out. Nothing that the command started is left."""
        print(f"$ {command}", file=log, flush=True)
        output = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        shell = subprocess.Popen(command, shell=True, cwd=self.source, env=self.env, process_group=0, **output)
        try:
            with suppress(subprocess.TimeoutExpired):
                return shell.wait(deadline - time.monotonic())
            return None
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(shell.pid, signal.SIGINT)  # so that pytest reports the failures that it has met
                for _ in range(10 * CLEAN_UP_SECONDS):
                    shell.poll()
                    os.killpg(shell.pid, 0)  # raises once all have ended
                    time.sleep(0.1)
                os.killpg(shell.pid, signal.SIGKILL)

    def _unpack(self):
        """The host's packages are left as they are, and are found after the bundle's."""
        shutil.rmtree(self.source, ignore_errors=True)
        with tarfile.open(BUNDLE / "source.tar.gz") as tar:
            tar.extractall(self.source, filter="data")
        venv.create(self.venv, clear=True, symlinks=True)
        (packages,) = self.venv.glob("lib/python*/site-packages")
        hosts = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        (packages / "host.pth").write_text(hosts)


def run_stage(host, name, out):
    began = time.monotonic()
    deadline = began + STAGE_SECONDS
    with (out / f"{name}.log").open("w") as log:
        if all(host.run(command, log, deadline) == 0 for command in host.set_up()):
            statuses = [host.run(command, log, deadline) for command in STAGES[name]]
            verdict = "OUT OF TIME" if None in statuses else "FAILED" if any(statuses) else "ok"
        else:
            verdict = "NOT SET UP"
    line = f"{verdict:12}{name:10}{time.monotonic() - began:4.0f} s"
    with (out / "summary.txt").open("a") as summary:
        print(line, file=summary)
    print(*(out / f"{name}.log").read_text(errors="replace").splitlines()[-30:], line, sep="\n", flush=True)
    return verdict == "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for the results (results)")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "kvbaton-bundle"), help="needs 20 GB")
    parser.add_argument("--cpu", action="store_true", help="try the bundle with no GPU, on a tiny checkpoint")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - STAGES.keys():
        parser.error(f"there is no stage {', '.join(sorted(unknown))}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    host = Host(arguments.work.resolve(), arguments.cpu)
    passed = [run_stage(host, name, arguments.out) for name in arguments.stages or STAGES]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
