"""Models by name, against a hub of our own. The hub's settings are read at import, so each call is a process."""

import hashlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from kvbaton.model.hub import fetch_model
from kvbaton.setup_error import SetupError
from support.cluster import PATIENCE_S, Process, free_port, run_kvbaton, wait_until
from support.mock_server import mock_server

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
FILES = {
    "config.json": json.dumps({"architectures": ["MambaForCausalLM"]}).encode(),
    "tokenizer.json": b"{}",
    "model.safetensors": b"weights" * 1000,
    "consolidated.safetensors": b"the same again",
    "onnx/model.onnx": b"and again",
}


@pytest.fixture
def hub(tmp_path):
    """Has org/open and org/gated, the second for the token "secret" alone."""
    state = SimpleNamespace(downloads=[], delay=0)

    def answer(request, _):
        parts = unquote(urlsplit(request.path).path).removeprefix("/api/models").strip("/").split("/", 4)
        _, name, verb, revision, file = (parts + [""] * 4)[:5]
        commit = revision if revision in COMMITS.values() else COMMITS.get(revision or "main")
        if name not in ("open", "gated"):
            return 401, {"X-Error-Code": "RepoNotFound"}, {}
        if not commit:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        digests = {path: hashlib.sha1(content).hexdigest() for path, content in FILES.items()}
        if verb == "tree":
            return 200, {}, [{"type": "file", "path": p, "size": len(FILES[p]), "oid": digests[p]} for p in FILES]
        if verb != "resolve":
            return 200, {}, {"id": f"org/{name}", "sha": commit, "siblings": [{"rfilename": path} for path in FILES]}
        if name == "gated" and request.headers.get("Authorization") != "Bearer secret":
            return 401, {"X-Error-Code": "GatedRepo"}, {}
        if request.command == "GET":
            state.downloads.append(file)
            time.sleep(state.delay)
        return 200, {"X-Repo-Commit": commit, "ETag": digests[file]}, FILES[file]

    with mock_server(answer) as url:
        state.env = {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
        }
        yield state


def fetch(env, *arguments):
    script = "import logging, sys, kvbaton.model.hub; logging.basicConfig(level='INFO'); "
    script += "print(kvbaton.model.hub.fetch_model(*sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", script, *arguments], env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return Path(done.stdout.decode().strip()), done.stderr.decode()


def refusal(env, *arguments):
    done = run_kvbaton("serve", *arguments, "--port=0", "--grpc-port=0", env=env)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    return line


def test_only_the_needed_files_are_downloaded_once_and_then_work_offline(hub):
    folder, log = fetch(hub.env | {"HF_TOKEN": "secret"}, "org/gated", "v2")
    assert folder.name == COMMITS["v2"]
    assert (folder / "model.safetensors").read_bytes() == FILES["model.safetensors"]
    assert "downloading the weights of org/gated" in log
    assert "\r" not in log

    assert fetch(hub.env | {"HF_HUB_OFFLINE": "1"}, "org/gated", "v2") == (folder, "")
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_a_download_that_was_cut_short_is_finished_with_bars_on_a_terminal(hub, monkeypatch):
    shards = {f"model-{i}.safetensors": bytes([i]) * 100 for i in range(2)}
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}).encode()
    monkeypatch.setitem(globals(), "FILES", {"config.json": b"{}", "model.safetensors.index.json": index} | shards)
    folder, _ = fetch(hub.env, "org/open")
    (folder / "model-1.safetensors").unlink()

    ours, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    script = "import kvbaton.model.hub; kvbaton.model.hub.fetch_model('org/open')"
    subprocess.run([sys.executable, "-c", script], env=os.environ | hub.env, stderr=terminal, check=True)
    os.set_blocking(ours, False)
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(terminal)
    assert b"Fetching" in shown
    assert (folder / "model-1.safetensors").is_file()


def test_the_shards_that_the_index_lists_are_downloaded_whatever_their_names(hub, monkeypatch):
    shards = {f"{name}.safetensors": name.encode() for name in ("layers-0", "mtp", "outside")}  # as in Qwen's FP8 ones
    index = json.dumps({"weight_map": dict(zip("abc", shards, strict=True))}).encode()
    wanted = {"config.json": b"{}", "model.safetensors.index.json": index} | shards
    monkeypatch.setitem(globals(), "FILES", wanted | {"consolidated.safetensors": b"the same again"})
    fetch(hub.env, "org/open")
    assert sorted(hub.downloads) == sorted(wanted)


@pytest.mark.parametrize(("config", "fetched"), [({"draft_vocab_size": 32000}, True), ({}, False)])
def test_a_pickle_is_downloaded_only_for_an_eagle3_head(hub, monkeypatch, config, fetched):
    monkeypatch.setitem(globals(), "FILES", {"config.json": json.dumps(config).encode(), "pytorch_model.bin": b"w"})
    folder, _ = fetch(hub.env, "org/open")
    assert (folder / "pytorch_model.bin").is_file() == fetched


def test_an_unsupported_architecture_is_refused_before_its_weights_are_downloaded(hub):
    assert "architecture MambaForCausalLM is not supported" in refusal(hub.env, "org/open")
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        (["org/gated"], {}, "/org/gated, then run `hf auth login` or set HF_TOKEN"),
        (["org/typo"], {}, "org/typo is neither a folder nor a model on the hub"),
        (["org/open", "--set=revision=v3"], {}, "org/open has no revision 'v3'"),
        (["org/open"], {"HF_HUB_OFFLINE": "1"}, "org/open is not in the cache, and HF_HUB_OFFLINE is set"),
    ],
    ids=["gated", "missing", "revision", "offline"],
)
def test_a_model_that_cannot_be_had_is_one_line_that_names_the_fix(hub, arguments, env, expected):
    assert expected in refusal(hub.env | env, *arguments)


def test_check_asks_the_hub_for_small_files_only(hub):
    done = run_kvbaton("check", "org/open", env=hub.env)
    assert (done.returncode, "architecture MambaForCausalLM is not supported" in done.stderr) == (1, True)
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]


def test_check_says_what_it_could_not_check(hub, tiny, monkeypatch):
    def notes(model, **env):
        drafter = "speculative_config={decoding_type: DraftTarget, speculative_model: org/gated}"
        done = run_kvbaton("check", model, *["--set", drafter] * (model == tiny), env=hub.env | env)
        assert (done.returncode, done.stdout.startswith("# Valid as far as it was checked")) == (0, True), done.stderr
        return done.stdout

    offline = {"HF_HUB_OFFLINE": "1"}
    assert re.search("Not checked: the architecture, .* org/open is not in the cache", notes("org/open", **offline))
    assert "Not checked: the drafter. org/gated is not in the cache" in notes(tiny, **offline)
    files = {name: (tiny / name).read_bytes() for name in ("config.json", "tokenizer.json", "model.safetensors")}
    monkeypatch.setitem(globals(), "FILES", files)
    without_weights = notes("org/open")
    assert "Not checked: tensors and memory. The weights of org/open are not downloaded" in without_weights

    fetch(hub.env, "org/open")
    done = run_kvbaton("check", "org/open", env=hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert (done.returncode, "Not checked" in done.stdout) == (0, False)
    [estimate] = re.findall("# gen rank 0: about (.* of weights, 256 B of KV for each token)", without_weights)
    assert f"# gen rank 0: {estimate}" in done.stdout


def test_ctrl_c_does_not_wait_for_a_download(hub):
    hub.delay = 600
    with Process("serve", "org/open", "--port=0", "--grpc-port=0", env=hub.env) as serve:
        wait_until(lambda: hub.downloads)
        serve.popen.send_signal(signal.SIGINT)
        assert (serve.popen.wait(PATIENCE_S), serve.log) == (0, "")


def test_a_hub_that_is_down_is_one_line(hub):
    assert "cannot be reached" in refusal(hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}, "org/open")


def test_a_path_that_is_no_model_is_refused_without_asking_the_hub(tmp_path):
    (tmp_path / "model.gguf").touch()
    for path, expected in [("absent", "there is no folder"), ("model.gguf", "is a file"), ("", "has no config.json")]:
        with pytest.raises(SetupError, match=expected):
            fetch_model(str(tmp_path / path))
