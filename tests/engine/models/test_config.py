"""How families read config.json. tests/engine/models/test_families.py checks what they compute from it."""

import copy
import json
import subprocess
import sys

import pytest
from transformers import AutoConfig

from kvbaton.model.architecture import CacheGroup, Llama3Scaling, Rope
from kvbaton.model.files import read_config
from kvbaton.model.sharding import shards
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.registry import FAMILIES, load_architecture, read_architecture
from support.families import EXAMPLES, SETTINGS, SHAPE

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 256,
    "num_attention_heads": 32,
    "num_hidden_layers": 6,
    "vocab_size": 100,
}
SIX = (0, 1, 2, 3, 4, 5)
QWEN2, GEMMA3, PHI3 = ({"model_type": name} for name in ("qwen2", "gemma3_text", "phi3"))
DEEPSEEK, QWEN35, GEMMA4 = ({"model_type": name} for name in ("deepseek_v3", "qwen3_5_text", "gemma4_text"))
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
NO_ARITHMETIC = {
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    "_sliding_window_pattern",  # a note of how `layer_types` came about
    # Only for training.
    *("initializer_range", "pretraining_tp", "router_aux_loss_coef", "router_jitter_noise"),
    *("id2label", "label2id", "problem_type"),
    # How transformers itself runs the model, and what it returns.
    *("dtype", "use_cache", "chunk_size_feed_forward", "is_encoder_decoder", "transformers_version", "_name_or_path"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
}
# Latent attention has no KV heads, and where every layer has experts there is no plain MLP.
UNUSED = {"deepseek_v3": ["num_key_value_heads"], "qwen3_5_moe_text": ["intermediate_size"]}


@pytest.fixture
def load(tmp_path):
    def load(base=CONFIG, **changes):
        (tmp_path / "config.json").write_text(json.dumps(base | changes), encoding="utf-8-sig")
        return load_architecture(tmp_path)

    return load


def test_both_spellings_of_rope_read_alike(load):
    old = load(rope_theta=500000, rope_scaling=LLAMA3)
    assert old == load(rope_parameters=LLAMA3 | {"rope_theta": 500000.0})
    assert old.rope == Rope(500000.0, Llama3Scaling(32.0, 1.0, 4.0, 8192))
    assert load(rope_theta=1e6, rope_scaling=None) == load(rope_parameters={"rope_type": "default", "rope_theta": 1e6})


@pytest.mark.parametrize("hidden", [{"rope_theta": 1e6}, {"partial_rotary_factor": 0.5}])
def test_rope_scaling_may_stand_beside_rope_parameters_only_if_no_setting_is_lost(load, hidden):
    linear = {"type": "linear", "factor": 4}
    with pytest.raises(SetupError, match=f"rope_scaling .* {next(iter(hidden))}"):
        load(**PHI3, rope_parameters=hidden, rope_scaling=linear)
    both = load(**PHI3, **hidden, rope_parameters=hidden, rope_scaling=linear)
    assert both == load(**PHI3, rope_parameters=hidden | linear)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_is_what_transformers_assumes(load, family):
    sparse = CONFIG | {"model_type": family}
    assert load(sparse) == load(AutoConfig.for_model(**sparse).to_dict())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_that_transformers_has_is_read_or_refused_unless_it_changes_no_logit(family):
    """One key may override another, as `layer_types` does `max_window_layers`, so each is tried in a few configs."""

    def is_noticed(key, config):
        changed = config | {key: another_value(config.get(key, written[key]))}
        try:
            return read_architecture(changed) != read_architecture(config)
        except SetupError:
            return True

    sparse = CONFIG | {"model_type": family}
    windowed = sparse | {"use_sliding_window": True, "sliding_window": 9, "num_hidden_layers": 64}
    settings = [SHAPE | SETTINGS.get(family, {}) | each.settings for each in EXAMPLES.values() if each.family == family]
    written, *variants = (AutoConfig.for_model(family, **copy.deepcopy(each)).to_dict() for each in settings)
    configs = [written, *variants, sparse, *([windowed] if "use_sliding_window" in written else [])]
    assert all(map(read_architecture, configs))
    keys = [key for key in written if key not in NO_ARITHMETIC and not key.endswith(("dropout", "pdrop"))]
    assert [key for key in keys if not any(is_noticed(key, config) for config in configs)] == UNUSED.get(family, [])


def another_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    return {"other": 1} if isinstance(value, dict) else ["other"] if isinstance(value, list) else "other"


def test_a_null_is_not_the_familys_default(load):
    assert load(model_type="mistral", num_key_value_heads=None, sliding_window=None).kv_heads == 32
    assert load(model_type="mistral", sliding_window=None).cache_groups == (CacheGroup(SIX, None, 8, 32),)


def test_a_multimodal_config_gives_its_text_model_with_the_defaults_that_it_leaves_out(load, tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024}
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "eos_token_id": [1, 106]}
    expected = load(AutoConfig.for_model(**text).to_dict())
    assert load(outer, text_config=text | {"eos_token_id": 1}, vision_config={"hidden_size": 8}) == expected
    routers = read_config(tmp_path)
    assert (routers["vocab_size"], routers["eos_token_id"]) == (expected.vocab_size, [1, 106])


def test_the_digest_covers_shape_and_constants_but_not_rope(load):
    assert load().digest == load(rope_theta=5, max_position_embeddings=99, use_cache=False).digest
    granite, moe = {"model_type": "granite"}, {"model_type": "qwen3_moe"}
    changes = [
        *({}, {"rms_norm_eps": 1e-5}, {"num_hidden_layers": 4}, {"tie_word_embeddings": True}, QWEN2),
        *(granite, granite | {"residual_multiplier": 2}, granite | {"logits_scaling": 2}),
        *(moe, moe | {"norm_topk_prob": True}, moe | {"num_experts_per_tok": 2}),
        *(GEMMA3, GEMMA3 | {"sliding_window": 9}, GEMMA3 | {"rope_local_base_freq": 9}),
    ]
    assert len({load(**change).digest for change in changes}) == len(changes)


def test_fingerprints_are_those_that_earlier_releases_gave(load):
    shape = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
    digests = ["05b82ce4b6883a5c", "4594458f5041270f", "3ca6164b93fef710"]
    assert [load(model_type=family, **shape).digest for family in ("llama", "qwen2", "qwen3")] == digests
    assert str(load(rope_theta=500000, rope_scaling=LLAMA3).rope) == (
        "llama3 theta=500000.0 factor=32.0 low_freq_factor=1.0 high_freq_factor=4.0 original_max_positions=8192"
    )


def test_layers_fall_into_cache_groups_by_their_window(load):
    assert load(**GEMMA3).cache_groups == (CacheGroup((5,), None, 4, 256), CacheGroup(SIX[:5], 4096, 4, 256))
    assert load(model_type="mistral").cache_groups == (CacheGroup(SIX, 4096, 8, 32),)


@pytest.mark.parametrize(
    "window",
    [
        {"use_sliding_window": False, "max_window_layers": 0},
        {"use_sliding_window": True, "max_window_layers": 6},
        {"use_sliding_window": True, "max_window_layers": 0, "sliding_window": 32768},
    ],
)
def test_a_window_that_hides_nothing_is_full_attention(load, window):
    assert load(**QWEN2, **window) == load(**QWEN2)


def test_a_family_without_windows_accepts_one_that_is_off_or_hides_nothing(load):
    assert load(sliding_window=9, use_sliding_window=False) == load(sliding_window=2048) == load()


def test_yarn_lengthens_the_context(load):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert load(**QWEN2, rope_scaling=yarn).max_positions == 131072


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["DeepseekV2ForCausalLM"]}, "DeepseekV2ForCausalLM .* runs .*LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequence"),
        ({"architectures": ["LlavaForConditionalGeneration"], "text_config": CONFIG}, "LlavaFor"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_scaling": {"type": "mrope"}}, "rope_scaling of type mrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}, "rope_theta": 1}, "rope_theta"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1}}}, "rope_parameters"),
        ({"rope_parameters": [1]}, "rope_parameters"),
        ({"rope_scaling": LLAMA3 | {"factor": None}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (PHI3 | {"partial_rotary_factor": 0.1}, "partial_rotary_factor"),
        (PHI3 | {"rope_scaling": {"type": "longrope", "short_factor": [1, 2]}}, "short_factor .* 16"),
        (PHI3 | {"rope_scaling": {"type": "longrope", "long_mscale": 1.2}}, "long_mscale"),
        (PHI3 | {"attention_bias": True}, "attention_bias"),
        (PHI3 | {"lm_head_bias": True}, "lm_head_bias"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 9}, "sliding_window"),
        ({"model_type": "granitemoe", "sliding_window": 9}, "sliding_window"),
        ({"attention_chunk_size": 9}, "attention_chunk_size"),
        (QWEN2 | {"dual_chunk_attention_config": {"chunk_size": 9}}, "dual_chunk_attention_config"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"hidden_act": "gelu"}, "hidden_act .*gelu"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        (GEMMA3 | {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (GEMMA3 | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3 | {"hidden_activation": "silu"}, "hidden_activation"),
        (GEMMA3 | {"rope_parameters": {"rope_theta": 5}}, "rope_parameters"),
        (GEMMA3 | {"layer_types": ["sliding_attention"]}, "layer_types"),
        (QWEN2 | {"layer_types": ["sliding_attention"] * 6}, "sliding_attention"),
        (QWEN2 | {"layer_types": ["linear_attention"] * 6}, "linear_attention"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": ["0"]}, "mlp_only_layers"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        (DEEPSEEK | {"scoring_func": "softmax"}, "scoring_func"),
        (DEEPSEEK | {"topk_method": "group_limited_greedy"}, "topk_method"),
        (DEEPSEEK | {"n_group": 3}, "n_group"),
        (DEEPSEEK | {"n_group": 128, "topk_group": 3}, "topk_group"),
        (DEEPSEEK | {"architectures": ["DeepseekV32ForCausalLM"]}, "DeepseekV32"),
        (QWEN35 | {"linear_num_value_heads": 24}, "linear_num_value_heads"),
        (QWEN35 | {"attn_output_gate": False}, "attn_output_gate"),
        (QWEN35 | {"layer_types": ["sliding_attention"] * 6}, "sliding_attention"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (GEMMA4 | {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"head_dim": 100}, "head_dim 100"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"vocab_size": None}, "vocab_size"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
    ],
)
def test_what_cannot_run_is_refused_by_name(load, changes, named):
    with pytest.raises(SetupError, match=rf"config\.json: .*{named}"):
        load(**changes)


@pytest.mark.parametrize(
    ("changes", "split", "problem"),
    [
        (QWEN35, (32, 1), "16 linear attention key heads; these sizes can: 1, 2, 4"),
        (GEMMA4 | {"num_hidden_layers": 12, "num_kv_shared_layers": 6}, (1, 6), "the last 8 share KV .* 1 to 5 works"),
    ],
)
def test_no_split_repeats_a_state_or_parts_layers_that_share_kv(load, changes, split, problem):
    with pytest.raises(SetupError, match=problem):
        shards(load(**changes), *split)


def test_a_folder_without_a_config_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"no config\.json"):
        load_architecture(tmp_path)


def test_the_registry_is_light_enough_for_the_command_line():
    code = "import sys, kvbaton_engine.models.registry; print({'numpy', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
