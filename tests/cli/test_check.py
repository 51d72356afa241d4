"""`kvbaton check` says what `kvbaton serve` would."""

import json
import os
import re
import shutil
import socket

import pytest
import yaml

from kvbaton.cli.check import check
from kvbaton.config import WorkerConfig, parse_config
from kvbaton.setup_error import SetupError
from kvbaton_engine.worker.sizes import rank_sizes
from support.checkpoints import make_checkpoint
from support.cluster import free_port, run_kvbaton
from support.families import write_example
from support.stepped import load_core
from support.tiny_tokenizer import VOCAB_SIZE

ANY_PORTS = ["--set=port=0", "--set=grpc_port=0"]


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_it_prints_the_resolved_cluster(tiny, tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text("backend: pytorch\nmax_batch_size: 8\ncontext_servers: {num_instances: 3}\n")
    arguments = [tiny, "-c", file, *ANY_PORTS, "--set=generation_servers.max_batch_size=2", "--set=served_model_name=é"]
    done = run_kvbaton("check", *arguments, env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("# Valid: a router, 3 ctx and 1 gen.\n# These keys have no effect here: backend\n")
    assert "- \\xe9\n" in done.stdout  # the locale lacks that character
    resolved = yaml.safe_load(done.stdout)
    assert resolved["model"] == str(tiny)
    assert [resolved[name]["max_batch_size"] for name in ("context_servers", "generation_servers")] == [8, 2]


@pytest.mark.parametrize(
    ("spoil", "setting", "expected"),
    [
        (shutil.rmtree, None, "there is no folder"),
        (lambda model: edit(model / "config.json", architectures=["MambaForCausalLM"]), None, "Mamba.* not supported"),
        (None, "max_seq_len=2049", "max_seq_len 2049 is past the 2048 positions"),
        (None, "tensor_parallel_size=3", "generation_servers: tensor_parallel_size 3 .* can: 1, 2, 4$"),
        (None, "hostname=192.0.2.1", "anyone who can reach 192.0.2.1"),  # no host has it, so nothing could listen
        (None, f"kv_cache_config.max_tokens={2**31 - 1}", "gen-0 could not start: too little memory"),
        (lambda model: os.truncate(model / "model.safetensors", 100), None, r"gen-0 could .*model\.safetensors"),
    ],
    ids=["folder", "architecture", "max_seq_len", "split", "no key", "memory", "weights"],
)
def test_a_refusal_is_the_same_one_line_as_serves(model, spoil, setting, expected):
    if spoil:
        spoil(model)
    arguments = [model, *ANY_PORTS, "--set=context_servers.num_instances=0", *[f"--set={setting}"] * bool(setting)]
    checked, served = (run_kvbaton(command, *arguments) for command in ("check", "serve"))
    assert (checked.returncode, checked.stdout) == (served.returncode, served.stdout) == (1, "")
    [line], (*log, last) = checked.stderr.splitlines(), served.stderr.splitlines()
    assert all(re.match(r"[\d:]{8} (INFO|WARNING) ", entry) for entry in log), served.stderr
    assert re.search(expected, line)
    assert line.partition("GB, but")[0] == last.partition("GB, but")[0]  # free memory varies


def checked(model, **keys):
    return check(parse_config({"model": str(model), "port": 0, "grpc_port": 0} | keys))


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("kind", "spoil", "expected"),
    [
        ("DraftTarget", swap_two_tokens, "does not have the target's vocabulary"),
        ("DraftTarget", lambda draft: edit(draft / "config.json", intermediate_size=128), "but config.json implies"),
        ("DraftTarget", lambda draft: (draft / "model.safetensors").unlink(), "has no model.safetensors"),
        ("Eagle3", lambda draft: None, "it is not an EAGLE-3 head"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tiny, model, kind, spoil, expected):
    spoil(model)
    with pytest.raises(SetupError, match=expected):
        checked(tiny, speculative_config={"decoding_type": kind, "speculative_model": str(model)})


def test_a_draft_model_may_lack_a_token_that_the_target_has_in_its_padding(tmp_path):
    draft = make_checkpoint(tmp_path / "draft", vocab_size=VOCAB_SIZE + 8)
    target = shutil.copytree(draft, tmp_path / "target")
    edit(target / "tokenizer_config.json", added_tokens_decoder={VOCAB_SIZE: {"content": "<think>"}})
    drafter = {"decoding_type": "DraftTarget", "speculative_model": str(draft)}
    assert checked(target, speculative_config=drafter, context_servers={"num_instances": 0}).startswith("# Valid:")


@pytest.mark.parametrize(
    ("file", "changes", "expected"),
    [
        ("config.json", {"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ("generation_config.json", {"top_p": 7}, "top_p"),
        ("generation_config.json", {"suppress_tokens": [VOCAB_SIZE]}, "suppress_tokens must list token ids"),
        ("tokenizer_config.json", {"chat_template": "{% fi %}"}, "router could not start: the chat template has a"),
        ("tokenizer.json", {"model": None}, "is not a tokenizer"),
    ],
)
def test_each_file_of_the_model_is_read(model, file, changes, expected):
    edit(model / file, **changes)
    with pytest.raises(SetupError, match=expected):
        checked(model)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("KVBATON_THREADS", "0"), ("KVBATON_CACHE_GB", "much"), ("KVBATON_CACHE", "/dev/null/x"), ("KVBATON_API_KEY", "")],
)
def test_so_is_the_environment(tiny, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SetupError, match=variable):
        checked(tiny)


def test_a_template_in_the_config_is_read_before_the_model_is_looked_for(tmp_path):
    with pytest.raises(SetupError, match="cannot read the chat template"):
        checked("./absent", chat_template=str(tmp_path / "absent.jinja"))


def test_a_taken_port_is_noted_and_one_named_twice_is_refused(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"serve cannot listen on 127.0.0.1:{port}: the port is taken" in checked(tiny, port=port)
    with pytest.raises(SetupError, match="both name"):
        checked(tiny, port=(port := free_port()), grpc_port=port)


def test_it_prints_what_each_rank_would_hold(tmp_path):
    model = write_example(tmp_path, "qwen3_5_text")
    sections = {"context_servers": {"pipeline_parallel_size": 2}, "generation_servers": {"tensor_parallel_size": 2}}
    _, *sizes = (line for line in checked(model, **sections).splitlines() if line.startswith("#"))
    # The second of its three layers has two KV heads of 32, and each of the others a state of 5,248 values.
    assert [re.sub(r"[\d.]+ kB of weights", "weights", line) for line in sizes] == [
        "# ctx rank 0: weights, 21.0 kB of state for each sequence.",
        "# ctx rank 1: weights, 256 B of KV for each token, 21.0 kB of state for each sequence.",
        "# gen ranks 0 to 1, each: weights, 128 B of KV for each token, 21.0 kB of state for each sequence.",
    ]


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_weights_that_it_counts_are_those_that_a_worker_packs(tiny, tmp_path, monkeypatch, quantization):
    monkeypatch.setenv("KVBATON_CACHE", str(tmp_path))
    [sizes] = rank_sizes(tiny, WorkerConfig(quantization=quantization))
    load_core(tiny, quantization=quantization)
    assert max(path.stat().st_size for path in tmp_path.rglob("*")) == pytest.approx(sizes.weight_bytes, rel=0.05)
