import json

import pytest

from kvbaton.model.architecture import Llama3Scaling, Rope
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.registry import load_architecture

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 100,
}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"]}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}


@pytest.fixture
def load(tmp_path):
    def load(**changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes), encoding="utf-8-sig")
        return load_architecture(tmp_path)

    return load


def test_both_spellings_of_rope_read_alike(load):
    old = load(rope_theta=500000, rope_scaling=LLAMA3)
    assert old == load(rope_parameters=LLAMA3 | {"rope_theta": 500000.0})
    assert old.rope == Rope(500000.0, Llama3Scaling(32.0, 1.0, 4.0, 8192))
    assert str(old.rope).startswith("llama3 theta=500000.0 factor=32.0")
    assert load(rope_theta=1e6, rope_scaling=None) == load(rope_parameters={"rope_type": "default", "rope_theta": 1e6})


def test_what_a_config_leaves_out_is_what_transformers_assumes(load):
    llama = load(num_key_value_heads=None)
    assert (llama.kv_heads, llama.head_dim, llama.max_positions, llama.rope) == (4, 32, 2048, Rope(10000.0))
    assert load(architectures=None, model_type="qwen3").head_dim == 128


def test_the_digest_covers_shape_and_constants_but_not_rope(load):
    assert load().digest == load(rope_theta=5, max_position_embeddings=99, use_cache=False).digest
    changes = [{}, {"rms_norm_eps": 1e-5}, {"num_hidden_layers": 4}, {"tie_word_embeddings": True}, QWEN2]
    assert len({load(**change).digest for change in changes}) == len(changes)


@pytest.mark.parametrize(
    "window", [{"use_sliding_window": False}, {"use_sliding_window": True, "max_window_layers": 3}]
)
def test_a_window_that_no_layer_uses_is_accepted(load, window):
    assert load(**QWEN2, sliding_window=4096, **window) == load(**QWEN2)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"], "model_type": "llama"}, "LlamaForSequence"),
        ({"architectures": None, "model_type": "gpt2"}, "gpt2"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1}}}, "rope_parameters"),
        ({"rope_scaling": LLAMA3 | {"factor": None}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        (QWEN2 | {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        (QWEN2 | {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"head_dim": 100}, "head_dim 100"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
    ],
)
def test_what_cannot_run_is_refused_by_name(load, changes, named):
    with pytest.raises(SetupError, match=rf"config\.json: .*{named}"):
        load(**changes)


def test_a_folder_without_a_config_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"no config\.json"):
        load_architecture(tmp_path)
