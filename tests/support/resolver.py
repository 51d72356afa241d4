"""What an install would bring, worked out by uv from the packages' metadata alone. pip would download them all."""

import subprocess
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).parents[2]


def resolve(python, platform="x86_64-manylinux_2_34", extras=(), also=()):
    """Each package's version, by name, for kvbaton with `extras` and the requirements in `also`."""
    command = [find_uv_bin(), "pip", "compile", ROOT / "pyproject.toml", "-", "--quiet", "--no-header", "--no-annotate"]
    command += [f"--python-version={python}", f"--python-platform={platform}", *(f"--extra={name}" for name in extras)]
    done = subprocess.run(command, input="\n".join(also), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(line.split("==") for line in done.stdout.split())
