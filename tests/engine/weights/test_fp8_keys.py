"""Qwen2's keys carry biases in the hundreds, beside which FP8 cannot hold what tells tokens apart."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from kvbaton.config import WorkerConfig
from kvbaton.setup_error import SetupError
from kvbaton_engine.worker.plan import plan_worker
from support.answers import ids
from support.checkpoints import make_checkpoint
from support.family_runs import in_one_pass

FP8_KV = WorkerConfig(kv_cache_config={"dtype": "fp8"})


def qwen2(folder, bias):
    """The bias is in each head's slowest rotary pair, where it adds much the same to every score."""
    path = make_checkpoint(folder, "qwen2") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.0.self_attn.k_proj.bias"][7::8] = bias
    save_file(tensors, path, {"format": "pt"})
    return folder


def harm_of_fp8_kv(folder):
    exact, narrow = (in_one_pass(folder, ids(60, 0), fp8_kv=fp8) for fp8 in (False, True))
    return np.linalg.norm(narrow - exact) / np.linalg.norm(exact)


def test_fp8_kv_is_refused_where_it_would_ruin_the_answers_and_only_there(tmp_path):
    mild, large = qwen2(tmp_path / "mild", 2), qwen2(tmp_path / "large", -200)
    assert harm_of_fp8_kv(large) > 3 * harm_of_fp8_kv(mild)
    assert plan_worker(mild, FP8_KV).kv_scales
    assert not plan_worker(large, WorkerConfig()).kv_scales
    with pytest.raises(SetupError, match=r"would ruin .*layers\.0\.self_attn\.k_proj\.bias reaches 200.*dtype to auto"):
        plan_worker(large, FP8_KV)
