"""Packs all that a GPU host with no network lacks, to install kvbaton and test it there.

PYTHONPATH=tests python tests/gpu_bundle/pack.py FOLDER
"""

import shutil
import subprocess
import sys
import tarfile
from fnmatch import fnmatch
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from support.resolver import GLIBC_MINOR, ROOT, resolve

MOST_BYTES = 56 * 2**20
PYTHON = "3.12"
# What the host has, each with what it needs. Of all else, the bundle has the release that an install would get.
ON_THE_HOST = {
    *("torch", "triton", "cuda-bindings", "transformers", "tokenizers", "safetensors", "huggingface-hub", "jinja2"),
    *("numpy", "scipy", "matplotlib", "psutil", "pyyaml", "rich", "sortedcontainers", "typer", "uvloop", "xxhash"),
    *("httpx", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist"),
    *("cmake", "nanobind", "ninja", "pip", "scikit-build-core"),
}
# The newest releases of those bring these along, but the host's older ones do not, or bring ones that are too old.
BUNDLED_ANYWAY = {
    *("annotated-types", "pydantic", "pydantic-core", "typing-extensions", "typing-inspection", "tzdata"),
    *("httpcore2", "httpx2", "truststore"),
}
FOR_THE_TESTS = ["jsonschema", "openai", "pytest-asyncio"]
# Its kernels for expert parallelism, its headers and tools, and its back ends for cloud storage.
NOT_NEEDED_OF_NIXL = ["nixl_ep*", "*/include/*", "*.scripts/*", "*perftest*", "*/libaws-*", "*/libazure-*"]
NOT_NEEDED_OF_NIXL += ["*plugin_OBJ*", "*plugin_AZURE*"]


def download_wheels(folder):
    hosts = resolve(PYTHON, ON_THE_HOST, project=False).keys() - BUNDLED_ANYWAY
    lacking = [f"{name}=={version}" for name, version in resolve(PYTHON, FOR_THE_TESTS).items() if name not in hosts]
    # pip takes only the platforms that it is given, letter for letter.
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    command += [f"--python-version={PYTHON}", *(f"--platform={platform}_x86_64" for platform in platforms)]
    subprocess.run([*command, *lacking], check=True)


def slim(wheel, patterns):
    """Takes files out of a wheel. pip does not miss those that its RECORD still lists."""
    whole = wheel.rename(wheel.with_suffix(".whole"))
    with ZipFile(whole) as source, ZipFile(wheel, "w") as slimmed:
        for entry in source.infolist():
            if not any(fnmatch(entry.filename, pattern) for pattern in patterns):
                slimmed.writestr(entry, source.read(entry), ZIP_DEFLATED)
    whole.unlink()


def pack_source(archive):
    """The working tree, with changes that are not committed yet."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    with tarfile.open(archive, "w:gz") as tar:
        for name in names:
            if (ROOT / name).is_file():
                tar.add(ROOT / name, name)


def main(folder):
    shutil.rmtree(folder, ignore_errors=True)
    download_wheels(folder / "wheels")
    slim(*folder.glob("wheels/nixl*.whl"), NOT_NEEDED_OF_NIXL)
    pack_source(folder / "source.tar.gz")
    shutil.copy(Path(__file__).with_name("run.py"), folder)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"{folder}: {size / 2**20:.1f} MiB")
    if size > MOST_BYTES:
        sys.exit(f"that is more than {MOST_BYTES // 2**20} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
