"""Dry runs of `pip install '.[extra]'`, against the package index as it is today."""

import re
import tomllib

import pytest
import yaml

from support.resolver import ROOT, resolve

EXTRAS = list(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
IMAGE = dict(re.findall(r'^ARG (\w+)="?(.*?)"?$', (ROOT / "docker/Dockerfile.cuda").read_text(), re.MULTILINE))


@pytest.mark.parametrize("python", ["3.11", "3.12"])
@pytest.mark.parametrize("extras", [*([name] for name in EXTRAS), EXTRAS], ids=",".join)
def test_it_resolves(extras, python):
    assert "torch" in resolve(python, extras=extras)


def test_the_cuda_image_has_the_compiler_that_its_torch_was_built_for():
    versions = resolve("3.12", extras=["cuda", *IMAGE["EXTRAS"].split(",")], also=[IMAGE["TORCH"]])
    major, minor, *_ = versions["cuda-toolkit"].split(".")
    assert major == "13"
    assert f"cuda:{major}.{minor}." in IMAGE["BASE"]


def test_the_cuda_image_and_the_documented_install_have_every_example_s_grammar_engine():
    configs = [yaml.safe_load(path.read_text()) for path in ROOT.glob("examples/*.yaml")]
    engines = {config.get("guided_decoding_backend", "llguidance") for config in configs}
    (documented,) = re.findall(r"pip install '\.\[(.*?)\]'", (ROOT / "docs/gpu.md").read_text())
    for extras in (documented, f"cuda,{IMAGE['EXTRAS']}"):
        assert engines <= resolve("3.12", extras=extras.split(",")).keys()
