"""Published models of the families whose weights we have never run: their configs, and their lists of tensors.

transformers builds each on the meta device, which gives every tensor's name and shape. Those are then put in the
published layout and format, and written as the header of a checkpoint that has no values.
"""

import copy
import json
import math
import re
import struct
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kvbaton.config import load_config
from kvbaton.model.sharding import shards
from kvbaton_engine.backends.native.recorder import check_tensors
from kvbaton_engine.models import mtp
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import forward, load_architecture
from support.tiny_tokenizer import save_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclass(frozen=True)
class Flagship:
    config: dict
    totals: tuple[int, int] | None = None  # the tensors in its published files, and their elements, where we know them
    example: str = ""


def pattern(kind, period, layers):
    return [kind if (layer + 1) % period else "full_attention" for layer in range(layers)]


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}}
    },
}
DEEPSEEK_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": DEEPSEEK_YARN | {"factor": 40, "beta_fast": 32, "beta_slow": 1},
    "quantization_config": FP8,
}
KIMI = DEEPSEEK | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "max_position_embeddings": 131072,
    "rope_theta": 50000.0,
    "rope_scaling": DEEPSEEK_YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0},
}
KIMI_25 = KIMI | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
    "rope_scaling": DEEPSEEK_YARN | {"factor": 64.0, "beta_fast": 32.0, "beta_slow": 1.0},
    "quantization_config": INT4,
}
DELTA = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
}
QWEN_NEXT = DELTA | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "partial_rotary_factor": 0.25,
    "rope_theta": 10000000,
    "rope_scaling": None,
    "quantization_config": FP8,
}


def qwen3_5(layers, width, heads, kv_heads, value_heads, **mlp):
    kind, name = ("qwen3_5_moe", "Qwen3_5Moe") if "num_experts" in mlp else ("qwen3_5", "Qwen3_5")
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    text = {
        "model_type": f"{kind}_text",
        "vocab_size": 248320,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "layer_types": pattern("linear_attention", 4, layers),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
        "attn_output_gate": True,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": kind,
        "tie_word_embeddings": False,
        "text_config": DELTA | text | mlp,
        "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": width},
    }


def qwen_experts(count, top_k, width):
    sizes = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": count, "num_experts_per_tok": top_k} | sizes


def gpt_oss(layers, experts):
    yarn = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": layers,
        "layer_types": pattern("sliding_attention", 2, layers),
        "sliding_window": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "hidden_act": "silu",
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": yarn | {"original_max_position_embeddings": 4096},
        "quantization_config": {"quant_method": "mxfp4"},
    }


def gemma4(layers, width, mlp_width, heads, kv_heads, period=6, unified=False, **keys):
    kind, name = ("gemma4_unified", "Gemma4Unified") if unified else ("gemma4", "Gemma4")
    text = {
        "model_type": f"{kind}_text",
        "vocab_size": 262144,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "layer_types": pattern("sliding_attention", period, layers),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "global_head_dim": 512,
        "final_logit_softcapping": 30.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    # It is the 31B's, whose totals we have. The others' towers only have to be left unread.
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "standardize": True}
    vision |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": kind,
        "tie_word_embeddings": True,
        "text_config": text | keys,
        "vision_config": {} if unified else vision,
    }


GEMMA_SMALL = {"sliding_window": 512, "hidden_size_per_layer_input": 256, "max_position_embeddings": 131072}
GEMMA_LARGE = {
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
FLAGSHIPS = {
    "deepseek-ai/DeepSeek-R1": Flagship(DEEPSEEK, (91_991, 684_531_386_000), "deepseek_r1.yaml"),
    "moonshotai/Kimi-K2-Instruct": Flagship(KIMI),
    "moonshotai/Kimi-K2.5": Flagship(
        {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "text_config": KIMI_25}
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct-FP8": Flagship(QWEN_NEXT, (151_479, 81_329_784_384)),
    "Qwen/Qwen3.5-27B": Flagship(qwen3_5(64, 5120, 24, 4, 48, intermediate_size=17408), (1_199, 27_781_427_952)),
    "Qwen/Qwen3.5-35B-A3B": Flagship(
        qwen3_5(40, 2048, 16, 2, 32, **qwen_experts(256, 8, 512)), (1_811, 35_951_822_704), "qwen3_5.yaml"
    ),
    "Qwen/Qwen3.5-397B-A17B": Flagship(qwen3_5(60, 4096, 32, 2, 64, **qwen_experts(512, 10, 1024))),
    "openai/gpt-oss-20b": Flagship(gpt_oss(24, 32), (459, 11_956_805_184)),
    "openai/gpt-oss-120b": Flagship(gpt_oss(36, 128), example="gpt_oss.yaml"),
    "google/gemma-4-E2B-it": Flagship(
        gemma4(35, 1536, 6144, 8, 1, period=5, **GEMMA_SMALL, num_kv_shared_layers=20, use_double_wide_mlp=True)
    ),
    "google/gemma-4-E4B-it": Flagship(gemma4(42, 2560, 10240, 8, 2, **GEMMA_SMALL, num_kv_shared_layers=18)),
    "google/gemma-4-12B-it": Flagship(
        gemma4(48, 3840, 15360, 16, 8, unified=True, **GEMMA_LARGE, num_global_key_value_heads=1)
    ),
    "google/gemma-4-26B-A4B-it": Flagship(
        gemma4(30, 2816, 2112, 16, 8, **GEMMA_LARGE, **GEMMA_EXPERTS, num_global_key_value_heads=2)
    ),
    "google/gemma-4-31B-it": Flagship(
        gemma4(60, 5376, 21504, 32, 16, **GEMMA_LARGE, num_global_key_value_heads=4),
        (1_188, 31_273_088_876),
        "gemma4.yaml",
    ),
}
_TOWER = re.compile("vis(ual|ion)|audio")
_NOT_IN_FP8 = re.compile(r"embed_tokens|head\.weight|gate\.weight|eh_proj|mtp\.fc|in_proj_ba")
_ELEMENT_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F8_E4M3": 1, "U8": 1}


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_few_experts(config):
    """Tensors for each expert make up nearly all of the longest lists."""
    counts = {key: 32 for key in ("n_routed_experts", "num_experts", "num_local_experts") if key in config}
    return config | counts | {key: with_few_experts(value) for key, value in config.items() if key == "text_config"}


def published_tensors(config):
    """Each one's type and shape, by its name."""
    if config["model_type"] == "kimi_k25":
        return {f"language_model.{name}": each for name, each in published_tensors(config["text_config"]).items()}
    shapes = _on_the_meta_device(config)
    shapes |= _next_token_layer(config.get("text_config", config), shapes)
    method, tensors = config.get("quantization_config", {}).get("quant_method"), {}
    for name, shape in shapes.items():
        # These keep a tensor for each expert, and so does Qwen3.5's next-token layer.
        apart = config["model_type"] in ("deepseek_v3", "kimi_k2", "qwen3_next") or name.startswith("mtp.")
        for part in _each_expert(name, shape) if apart and ".experts." in name else [(name, shape)]:
            tensors |= _quantised(*part, method)
    return tensors


def write_header(folder, tensors):
    """Tensors share their bytes, which are a hole in the file. Only the shapes that packed matrices state are there."""
    stated, header = {}, {}
    for name, (dtype, shape) in tensors.items():
        start = 0
        if name.endswith(".weight_shape"):
            outputs, words = tensors[name.replace("_shape", "_packed")][1]
            start = stated.setdefault(struct.pack("<ii", outputs, 8 * words), 8 * len(stated))
        end = start + math.prod(shape) * _ELEMENT_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + b"".join(stated))
        file.truncate(file.tell() + max(each["data_offsets"][1] for each in header.values()))


def assert_every_text_tensor_is_read(folder, config):
    """By its published name, and at its shape. Gives all the tensors."""
    tensors = published_tensors(config)
    write_header(write_config(folder, config), tensors)
    arch = load_architecture(folder)
    checkpoint = open_checkpoint(folder, arch)
    read = _stored(checkpoint, check_tensors(partial(forward, arch=arch), arch, checkpoint))
    if arch.mtp_layers:
        head = mtp.MtpHead.load(folder, arch)
        names = check_tensors(head.bind(mtp.next_token_layer), head.architecture, head.checkpoint)
        read |= _stored(head.checkpoint, names)
    (folder / "model.safetensors").unlink()

    scales = ("weight_scale_inv", "weight_scale", "weight_shape", "_proj_scales")  # a format checks these itself
    copies = (f"layers.{arch.layers}.embed_tokens.weight", "shared_head.head.weight")
    assert read == {name for name in tensors if not _TOWER.search(name) and not name.endswith(scales + copies)}
    return tensors


def assert_the_example_can_be_served(folder, name):
    config, arch = load_config(EXAMPLES / FLAGSHIPS[name].example), load_architecture(folder)
    assert config.model == name
    for section in (config.context_servers, config.generation_servers):
        assert len(shards(arch, *section.parallel_sizes)) == section.ranks > 1
        assert arch.context(section.max_seq_len) == section.max_seq_len
        assert arch.mtp_layers or not section.speculative_config


def write_flagship(folder, config):
    """A checkpoint with no values, from which a worker can be planned."""
    write_header(write_config(folder, config), published_tensors(config))
    save_tokenizer(folder)
    return folder


def _stored(checkpoint, names):
    """A fused tensor counts as read only if all its parts are."""
    unread = {source.stored for name, source in checkpoint.sources.items() if name not in names}
    return {checkpoint.source(name).stored for name in names} - unread


def _on_the_meta_device(config):
    keys = copy.deepcopy({key: value for key, value in config.items() if key != "quantization_config"})
    keys["model_type"] = keys["model_type"].replace("kimi_k2", "deepseek_v3")
    auto = AutoModelForImageTextToText if "text_config" in keys else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(AutoConfig.for_model(**keys))
    tied = model.all_tied_weights_keys
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}


def _next_token_layer(text, shapes):
    """transformers does not build it. It has the tensors of the last layer, and a few of its own."""
    layers, width, table = text["num_hidden_layers"], text["hidden_size"], (text["vocab_size"], text["hidden_size"])
    if text.get("num_nextn_predict_layers"):
        head = layer = f"model.layers.{layers}"
        own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,))
        own |= {"eh_proj": (width, 2 * width), "embed_tokens": table, "shared_head.head": table}
    elif text["model_type"].startswith("qwen"):
        head, layer = "mtp", "mtp.layers.0"
        own = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (width,))
        own |= {"fc": (width, 2 * width)}
    else:
        return {}
    last = f".layers.{layers - 1}."
    copied = {f"{layer}.{name.partition(last)[2]}": shape for name, shape in shapes.items() if last in name}
    return copied | {f"{head}.{name}.weight": shape for name, shape in own.items()}


def _each_expert(name, shape):
    (module, _, stack), (count, outputs, inputs) = name.rpartition("."), shape
    parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
    return [(f"{module}.{e}.{part}.weight", (outputs // len(parts), inputs)) for e in range(count) for part in parts]


def _quantised(name, shape, method):
    if method == "fp8" and len(shape) == 2 and not _NOT_IN_FP8.search(name):
        return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", [math.ceil(size / 128) for size in shape])}
    if method == "mxfp4" and len(shape) == 3:
        blocks = (shape[0], shape[2], shape[1] // 32)  # transformers holds these transposed
        return {f"{name}_blocks": ("U8", (*blocks, 16)), f"{name}_scales": ("U8", blocks)}
    if method == "compressed-tensors" and ".experts." in name:
        words, scales = ((shape[0], shape[1] // size) for size in (8, 32))
        return {f"{name}_packed": ("I32", words), f"{name}_scale": ("BF16", scales), f"{name}_shape": ("I32", (2,))}
    return {name: ("BF16", shape)}
