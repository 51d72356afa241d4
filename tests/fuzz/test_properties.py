"""The properties that `make fuzz` attacks, on seeded inputs and on those that have broken them before."""

import json
import random

import pytest

from support.checkpoints import SHAPE
from support.fuzzing import TARGETS

TRIES = 100
DEEP = b"[" * 2000
QWEN = SHAPE | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2}
FOUND = [
    ("streamed_event", DEEP),
    ("streamed_event", b'{"usage": {"prompt_tokens": Infinity}}'),
    ("config_file", b"[\n" * 2000),
    ("config_file", b"port: !!bool a"),
    ("config_file", b"chat_template_kwargs: &a {a: *a}"),
    ("model_config", DEEP),
    ("model_config", json.dumps(QWEN | {"layer_types": 1}).encode()),
    ("model_config", json.dumps(QWEN | {"max_window_layers": "a"}).encode()),
    ("model_config", json.dumps(QWEN | {"rope_theta": 10**400}).encode()),
    ("model_config", b'{"model_type": []}'),
    ("regex", b"[(?<x>]{9}"),
    ("safetensors_header", DEEP),
    ("safetensors_header", b'{"a": {"data_offsets": [Infinity, 8]}}'),
]


@pytest.mark.parametrize("name", TARGETS)
def test_a_property_holds_for_seeded_changes_to_its_inputs(name):
    target, rng = TARGETS[name], random.Random(name)
    for data in target.seeds:
        target.check(data)
    for _ in range(TRIES):
        data = rng.choice(target.seeds)
        for _ in range(rng.randint(1, 4)):
            data = target.mutate(data, rng)
        target.check(data)


@pytest.mark.parametrize(("name", "data"), FOUND, ids=range(len(FOUND)))
def test_a_property_holds_for_what_once_broke_it(name, data):
    TARGETS[name].check(data)
