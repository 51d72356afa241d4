"""Tiny random checkpoints of every registered family, as transformers writes them.

A family is tested with `SHAPE` just by being registered. `SETTINGS` switches on what it has besides, and `VARIANTS` has
the other forms in which it is published.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

from kvbaton_engine.models.registry import FAMILIES, load_architecture
from support.tiny_tokenizer import EOS, VOCAB_SIZE, save_tokenizer

WINDOW = 21
# No width is a whole number of panels, on one rank or on several.
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 84,
    "intermediate_size": 54,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,  # large enough to show if it is not read
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0} | ORIGINAL
LINEAR = {"rope_type": "linear", "rope_theta": 3000.0, "factor": 4.0}
# transformers checks the number of factors against hidden_size / heads.
PHI3 = {"hidden_size": 128, "partial_rotary_factor": 0.75} | ORIGINAL
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 8 for i in range(12)],
    "long_factor": [1.5 + i for i in range(12)],
}
BIASES = {"attention_bias": True, "mlp_bias": True}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
GRANITE = {
    "attention_bias": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "attention_bias": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.5},
    "mtp_num_hidden_layers": 1,
}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 38}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 46}
# What Gemma 4's larger models have in place of shared KV and per-layer embeddings.
GEMMA4_LARGE = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
SETTINGS = {
    "llama": BIASES | {"rope_parameters": LLAMA3},
    "qwen2": QWEN_WINDOW | {"tie_word_embeddings": True},
    "qwen3": {"attention_bias": True, "rope_parameters": YARN},
    "qwen3_moe": QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "granite": GRANITE | BIASES,
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
    "smollm3": BIASES | {"no_rope_layers": [1, 0, 1]},
    "mistral": {"sliding_window": WINDOW, "rope_parameters": LINEAR},
    "mixtral": EXPERTS,
    "phi3": PHI3 | {"rope_parameters": LONGROPE, "sliding_window": 2 * WINDOW},
    "gemma3_text": {
        "attention_bias": True,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 20,
        "rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 90}},
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 16,
        "kv_lora_rank": 48,
        "q_lora_rank": 44,
        "attention_bias": True,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        "first_k_dense_replace": 1,
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 38,
        "routed_scaling_factor": 1.5,
    },
    "qwen3_5_text": DELTA | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "gpt_oss": EXPERTS | {"sliding_window": WINDOW, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "sliding_window": WINDOW,
        "global_head_dim": 48,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_unified_text": {
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": WINDOW,
        "global_head_dim": 48,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
}


@dataclass(frozen=True)
class Example:
    family: str
    settings: dict = field(default_factory=dict)  # on top of the family's own
    published_layout: bool = True  # of tensors; otherwise the one that transformers 5 has in memory
    multimodal: bool = False
    rewrite: dict = field(default_factory=dict)  # keys of config.json to change once it is written; None removes one


def _old_rope(**keys):
    return {"rope_parameters": None} | keys


VARIANTS = {
    "granitemoe in memory's layout": Example("granitemoe", published_layout=False),
    "mixtral stacked, with a window": Example("mixtral", {"sliding_window": WINDOW}, published_layout=False),
    "qwen3_moe stacked, renormalised": Example(
        "qwen3_moe",
        QWEN_WINDOW | {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []},
        published_layout=False,
    ),
    "qwen3 with a window by the old keys": Example("qwen3", QWEN_WINDOW, rewrite={"layer_types": None}),
    "qwen2 with every key of yarn": Example(
        "qwen2",
        rewrite=_old_rope(
            rope_theta=50.0,
            rope_scaling={"type": "yarn", "factor": 9.0, "beta_fast": 3, "beta_slow": 0.5, "truncate": False}
            | {"mscale": 2.0, "mscale_all_dim": 0.7}
            | ORIGINAL,
        ),
    ),
    "llama with dynamic rope": Example("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "mistral with a window in one layer": Example(
        "mistral", rewrite={"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    ),
    "smollm3 by its interval, with a window": Example(
        "smollm3",
        {"use_sliding_window": True, "sliding_window": WINDOW},
        rewrite=_old_rope(no_rope_layers=None, no_rope_layer_interval=3, layer_types=None),
    ),
    "phi3 by the old keys": Example(
        "phi3",
        rewrite=_old_rope(
            rope_theta=700.0,
            partial_rotary_factor=0.75,
            rope_scaling={"type": "su"} | {key: LONGROPE[key] for key in ("short_factor", "long_factor")},
        ),
    ),
    "gemma3 by the old keys": Example(
        "gemma3_text",
        rewrite=_old_rope(
            rope_theta=5000.0,
            rope_local_base_freq=70.0,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
            layer_types=None,
            sliding_window_pattern=2,
        ),
    ),
    "gemma3 multimodal": Example("gemma3_text", multimodal=True),
    "gemma3 multimodal in memory's layout": Example("gemma3_text", multimodal=True, published_layout=False),
    "deepseek_v3 stacked, as Kimi K2 routes, with plain queries": Example(
        "deepseek_v3",
        {"n_group": 1, "topk_group": 1, "q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
        published_layout=False,
    ),
    "qwen3_5_moe multimodal": Example("qwen3_5_moe_text", multimodal=True, published_layout=False),
    "qwen3_next by its interval": Example(
        "qwen3_next",
        {"layer_types": None, "full_attention_interval": 3, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3},
        rewrite={"layer_types": None, "full_attention_interval": 3},
    ),
    "gpt_oss in blocks of 32": Example("gpt_oss", {"hidden_size": 96, "intermediate_size": 64}),
    "gemma4 with experts": Example(
        "gemma4_text",
        GEMMA4_LARGE | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 38},
        rewrite={"per_layer_config": None, "global_head_dim": 48, "num_global_key_value_heads": 1},
    ),
    "gemma4 multimodal": Example(
        "gemma4_text",
        GEMMA4_LARGE | {"attention_k_eq_v": False, "attention_bias": True, "pad_token_id": 0},
        multimodal=True,
    ),
}
EXAMPLES = {family: Example(family) for family in FAMILIES} | VARIANTS
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "num_position_embeddings": 4}
WRAPPERS = {
    "gemma3_text": {"model_type": "gemma3", "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4_text": {
        "model_type": "gemma4",
        "vision_config": VISION | {"num_key_value_heads": 1, "position_embedding_size": 4},
    },
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe", "vision_config": QWEN_VISION | {"out_hidden_size": 84}},
}


def write_example(folder, name) -> Path:
    # Imported here, as they take seconds.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    example = EXAMPLES[name]
    settings = json.loads(json.dumps(SHAPE | SETTINGS.get(example.family, {}) | example.settings))  # a deep copy
    config = AutoConfig.for_model(example.family, **settings)
    if example.multimodal:
        config = AutoConfig.for_model(**WRAPPERS[example.family], text_config=config)
    model = (AutoModelForImageTextToText if example.multimodal else AutoModelForCausalLM).from_config(config)
    generator = torch.Generator().manual_seed(0)
    learned = [
        (key, buffer) for key, buffer in model.named_buffers() if key.endswith(("correction_bias", "layer_scalar"))
    ]
    with torch.no_grad():
        for key, parameter in (*model.named_parameters(), *learned):
            noise = torch.randn(parameter.shape, generator=generator)
            if key.endswith("A_log"):  # a slow decay, so that a wrong state shows many tokens later
                parameter.copy_(noise - 3)
            elif key.endswith(("sinks", "router.bias")):  # transformers starts these at random
                parameter.copy_(noise)
            elif key.endswith("router.scale"):  # Gemma 4 divides by that root, which would leave the logits near ties
                parameter.copy_((1 + 0.25 * noise) * len(noise) ** 0.5)
            elif parameter.ndim == 1:  # a norm starts out as the identity, and a bias as 0
                parameter += 0.25 * noise
            else:  # large enough for attention to be sharp and to outweigh the embedding, so that wrong KV shows
                parameter.copy_(1.3 * noise / parameter.shape[-1] ** 0.5)

    folder = Path(folder)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=example.published_layout)
    written = json.loads((folder / "config.json").read_text()) | example.rewrite
    kept = {key: value for key, value in written.items() if value is not None or key not in example.rewrite}
    (folder / "config.json").write_text(json.dumps(kept))
    if (arch := load_architecture(folder)).mtp_layers:
        _add_next_token_layer(folder / "model.safetensors", arch, generator)
    save_tokenizer(folder)
    return folder


def _add_next_token_layer(path, arch, generator):
    """Published checkpoints have one, which transformers does not write. Here it copies the last layer that attends."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors, width = load_file(path), arch.hidden_size
    norms = [0.25 * torch.randn(width, generator=generator) for _ in range(3)]
    fused = torch.randn(width, 2 * width, generator=generator) / width**0.5
    if arch.family == "deepseek_v3":
        head = layer = f"model.layers.{arch.layers}"
        added = dict(zip(("enorm", "hnorm", "shared_head.norm"), (1 + norm for norm in norms), strict=True))
        added |= {"eh_proj": fused, "embed_tokens": tensors["model.embed_tokens.weight"]}
        added["shared_head.head"] = tensors["lm_head.weight"]
    else:
        head, layer = "mtp", "mtp.layers.0"
        added = dict(zip(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), norms, strict=True)) | {"fc": fused}
    copied = f".layers.{arch.cache_groups[0].layers[-1]}."
    tensors |= {f"{layer}.{key.partition(copied)[2]}": value.clone() for key, value in tensors.items() if copied in key}
    tensors |= {f"{head}.{key}.weight": value.bfloat16().clone() for key, value in added.items()}
    save_file(tensors, path, {"format": "pt"})
