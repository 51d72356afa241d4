"""Dry runs of `pip install '.[extra]'`, against the package index as it is today."""

import re
import tomllib

import yaml

from support.resolver import ROOT, resolve

EXTRAS = list(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
IMAGE = dict(re.findall(r'^ARG (\w+)="?(.*?)"?$', (ROOT / "docker/Dockerfile.cuda").read_text(), re.MULTILINE))


def test_all_the_extras_resolve_together_and_so_each_alone():
    assert {"flashinfer-python", "xgrammar", "pytest"} <= resolve("3.11", extras=EXTRAS).keys()


def test_the_cuda_image_agrees_with_its_torch_the_docs_and_the_examples():
    extras = f"cuda,{IMAGE['EXTRAS']}"
    versions = resolve("3.12", [IMAGE["TORCH"]], extras.split(","))
    major, minor, *_ = versions["cuda-toolkit"].split(".")
    assert major == "13"
    assert f"cuda:{major}.{minor}." in IMAGE["BASE"]
    assert f"pip install '.[{extras}]'" in (ROOT / "docs/gpu.md").read_text()
    configs = [yaml.safe_load(path.read_text()) for path in ROOT.glob("examples/*.yaml")]
    assert {config.get("guided_decoding_backend", "llguidance") for config in configs} <= versions.keys()
