"""What an install would bring, worked out by uv from the packages' metadata alone. pip would download them all."""

import subprocess
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
GLIBC_MINOR = 34  # 2.34, on x86-64 Linux


def resolve(python, requirements=(), extras=(), project=True):
    """Each package's version, by name, for these requirements and those of the project with its `extras`."""
    command = [find_uv_bin(), "pip", "compile", "-", *[ROOT / "pyproject.toml"] * project]
    command += [f"--python-version={python}", f"--python-platform=x86_64-manylinux_2_{GLIBC_MINOR}"]
    command += ["--quiet", "--no-header", "--no-annotate", *(f"--extra={name}" for name in extras)]
    done = subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(line.split("==") for line in done.stdout.split())
