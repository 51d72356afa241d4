import re
from functools import reduce
from pathlib import Path

import pytest
import yaml

from kvbaton.cli.check import describe
from kvbaton.config import ClusterConfig, WorkerConfig, load_config, parse_config
from kvbaton.config.foreign import LACKING, NO_EFFECT
from kvbaton.config.resolve import schema_keys
from kvbaton.setup_error import SetupError

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/configuration.md").read_text()

ANCHORED = """\
model: modèle

context_servers: &worker
  max_batch_size: 8
  kv_cache_config:
generation_servers:
  <<: *worker
  max_num_tokens: 99
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "cluster.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(file, encoding, newline):
    file.write_text(ANCHORED, encoding, newline=newline)
    config = load_config(file)
    gen = config.generation_servers
    assert (config.model, gen.max_batch_size, gen.max_num_tokens) == ("modèle", 8, 99)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "context_servers:\ngeneration_servers: {}\n"])
def test_an_empty_file_gives_the_defaults(file, text):
    file.write_text(text)
    assert load_config(file) == parse_config({})


def test_an_override_does_not_leak_through_an_anchor(file):
    file.write_text("context_servers: &worker {max_batch_size: 8}\ngeneration_servers: *worker\n")
    config = load_config(file, ["context_servers.max_batch_size=2"])
    assert (config.context_servers.max_batch_size, config.generation_servers.max_batch_size) == (2, 8)


def test_options_beat_overrides_which_beat_the_file(file):
    file.write_text("port: 1\ngrpc_port: 1\nmax_retries: 1\n")
    config = load_config(file, ["port=2", "grpc_port=2"], port=0, grpc_port=None)
    assert (config.port, config.grpc_port, config.max_retries) == (0, 2, 1)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"port: 1\nmodel: a\nport: 2\n", ":3: port was already given on line 1"),
        (b"model: a\ncontext_servers:\n  kv_cache_config:\n    max_token: 1\n", ":4: context_servers.kv_cache_config."),
        (b"model: a\n\nmax_seq_len: long\n", ":3: max_seq_len: should be a valid integer"),
        (b"model: a\nspeculative_config:\n  max_draft_len: 2\n", ":2: speculative_config.decoding_type: is required"),
        (b"context_servers:\n\tnum_instances: 1\n", ":2: "),
        (b"model: !!python/name:print\n", ":1: could not determine a constructor"),
        (b"model: a\n---\nmodel: b\n", ":2: expected a single document"),
        (b"model: mod\xe8le\n", " is not YAML in UTF-8"),
        (b"- model\n", " should hold keys"),
    ],
)
def test_a_bad_file_is_one_line_that_says_where(file, content, expected):
    file.write_bytes(content)
    with pytest.raises(SetupError) as error:
        load_config(file)
    assert str(error.value).startswith(f"{file}{expected}")
    assert "\n" not in str(error.value)


def test_a_bad_override_is_not_blamed_on_the_file(file):
    file.write_text("port: 1\n")
    with pytest.raises(SetupError, match=r"^port: "):
        load_config(file, ["port=x"])


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_is_valid_and_so_is_what_check_prints_for_it(example, file):
    config = load_config(example)
    assert config.ignored_keys == ()
    file.write_text(describe(config))
    assert load_config(file) == config


def table(title):
    section = MANUAL.split(f"## {title}\n")[1].split("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line[:1] == "|"][2:]


def names(cell):
    return re.findall("`(.+?)`", cell)


@pytest.mark.parametrize(("title", "section"), [("Cluster keys", ClusterConfig), ("Worker keys", WorkerConfig)])
def test_the_manual_gives_every_key_with_its_default(title, section):
    documented = {key.strip("`"): default for key, default, _ in table(title)}
    assert list(documented) == [key for key in schema_keys(section) if key not in NO_EFFECT]

    required = {"speculative_config.decoding_type": "NGram", "conditional_disagg_config.max_local_prefill_length": 0}
    config = parse_config(required).model_dump(mode="json")
    for key, default in documented.items():
        actual = reduce(dict.get, key.split("."), config | config["generation_servers"])
        assert default == "" if key in required else yaml.safe_load(default.strip("`")) == actual, key


def test_the_manual_lists_the_keys_with_no_effect_and_those_refused():
    idle = {".".join([*names(where), key]) for where, keys in table("Keys with no effect") for key in names(keys)}
    assert idle == set(NO_EFFECT)
    assert {key for keys, _ in table("Keys that are refused") for key in names(keys)} == {row.key for row in LACKING}
