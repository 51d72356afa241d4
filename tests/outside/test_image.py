"""The CPU image, as `make image-in-chroot` built it, run by buildah with no container engine. Needs root."""

import json
import shutil
import subprocess
from importlib.metadata import version

import pytest

from support.answers import ask, assert_handed_off
from support.cluster import PATIENCE_S, Cluster

IMAGE = f"localhost/kvbaton:{version('kvbaton')}"


def buildah(*arguments):
    return subprocess.run(["buildah", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture(scope="module")
def config():
    return json.loads(buildah("inspect", "--type=image", IMAGE))["OCIv1"]["config"]


@pytest.fixture(scope="module")
def container():
    name = buildah("from", "--pull-never", IMAGE)
    yield name
    buildah("rm", name)


def test_it_is_what_the_chart_expects(config):
    assert (config["Entrypoint"], config["User"]) == (["kvbaton"], "10001:10001")
    assert {"HOME=/tmp", "HF_HOME=/cache/huggingface", "KVBATON_CACHE=/cache/kvbaton"} <= set(config["Env"])


def test_nothing_of_the_build_is_left_and_the_user_cannot_change_the_program(container):
    script = "command -v g++ cc; find /src /etc/pip.conf /run/pip -type f -size +0; find /opt -writable; echo checked"
    assert buildah("run", "--isolation=chroot", container, "--", "sh", "-c", f"({script}) 2>/dev/null") == "checked"


def test_with_no_key_it_refuses_to_start_and_says_how_to_make_one(config, container):
    command = ["buildah", "run", "--isolation=chroot", container, "--", *config["Entrypoint"], *config["Cmd"]]
    done = subprocess.run(["unshare", "--net", *command], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode and "export KVBATON_API_KEY=" in done.stderr


def test_it_serves_the_bits_of_a_plain_worker_outside_it(config, container, smol, plain, tmp_path):
    model = shutil.copytree(smol, tmp_path / "model")  # the hub's cache holds links, and may be private
    for path in (model, *model.iterdir()):
        path.chmod(0o555)
    run = ["buildah", "run", "--isolation=chroot", f"--volume={model}:/model:ro", "--env=UCX_NET_DEVICES=lo"]

    class Contained(Cluster):
        command = (*run, container, "--", *config["Entrypoint"])

    cluster = Contained("/model")
    cluster.config = None  # its file would be outside
    cluster.arguments.append("--set=conditional_disagg_config.max_local_prefill_length=0")
    with cluster:
        request = {"prompt": "The capital of France is", "max_tokens": 12}
        assert "Paris" in ask(cluster, **request).text
        request |= {"temperature": 1, "seed": 3}
        assert ask(cluster, **request) == ask(plain, **request)
        assert_handed_off(cluster)
        assert {worker["transport"] for worker in cluster.workers()} == {"nixl"}
        gen = cluster.child("gen-0")
        assert {*gen.uids(), *gen.gids()} == {10001}
        gen.parent().terminate()  # `kvbaton serve` itself, as an engine would
        assert cluster.popen.wait(PATIENCE_S) == 0
