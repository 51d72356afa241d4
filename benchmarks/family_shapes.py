"""Random checkpoints of about a billion parameters, each in the proportions of a published model.

Widths and the numbers of heads and layers are cut down. The sizes of heads and windows, and the numbers of experts, are
the published ones.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from kvbaton.model.quantization import BLOCK

NOISE = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Shape:
    family: str
    settings: dict[str, Any]
    quantization: dict[str, Any] | None = None

    def config(self) -> PreTrainedConfig:
        """Without the quantisation."""
        tokens = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
        return AutoConfig.for_model(self.family, max_position_embeddings=131072, **tokens, **self.settings)


def sizes(hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int, vocab: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
    }


# DeepSeek-V3 at an eighth of its width.
DEEPSEEK = sizes(896, 2304, 7, 16, 16, 16160) | {
    "q_lora_rank": 192,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 1,
}
# Qwen3.5's smallest dense model, and its 35B-A3B at half its width.
QWEN = sizes(1024, 3584, 24, 8, 2, 248320) | {"linear_num_value_heads": 16, "tie_word_embeddings": True}
QWEN_MOE = sizes(1024, 256, 4, 8, 1, 32768) | {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
# gpt-oss-20b at a third of its width.
GPT_OSS = sizes(960, 960, 10, 24, 3, 28672) | {"num_local_experts": 32}
# Gemma 4's E2B and 26B-A4B, at half their widths.
GEMMA = sizes(768, 3072, 35, 4, 1, 131072) | {
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 128,
    "vocab_size_per_layer_input": 131072,
    "final_logit_softcapping": 30.0,
}
GEMMA_MOE = sizes(1408, 1056, 6, 8, 4, 32768) | {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 352,
    "final_logit_softcapping": 30.0,
}
SHAPES = {
    "deepseek": Shape("deepseek_v3", DEEPSEEK),
    "deepseek-fp8": Shape("deepseek_v3", DEEPSEEK, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}),
    "qwen3.5": Shape("qwen3_5_text", QWEN),
    "qwen3.5-moe": Shape("qwen3_5_moe_text", QWEN_MOE),
    "gpt-oss-mxfp4": Shape("gpt_oss", GPT_OSS, {"quant_method": "mxfp4"}),
    "gemma4": Shape("gemma4_text", GEMMA),
    "gemma4-moe": Shape("gemma4_text", GEMMA_MOE),
}


def in_transformers(shape: Shape) -> Any:
    """In bf16, as transformers runs FP8 and MXFP4 on a CPU."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shape.config(), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for module in model.modules():
        if "Rotary" in type(module).__name__ or hasattr(module, "scalar_embed_scale"):
            model._init_weights(module)  # their buffers are not in a checkpoint
    for seed, (name, tensor) in enumerate(model.state_dict().items()):
        if tensor.ndim == 1:
            tensor.fill_(0 if name.endswith(("bias", "A_log")) else 1)
        else:
            _fill(tensor, 1 if "embed_tokens" in name else 0.3 / math.sqrt(tensor.shape[-1]), seed)
    return model.eval()


def write(shape: Shape, folder: Path) -> None:
    model, tensors = in_transformers(shape), {}
    for name, tensor in model.state_dict().items():
        if name != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensors |= _as_published(name, tensor, (shape.quantization or {}).get("quant_method"))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model.config.update({"architectures": [type(model).__name__], "quantization_config": shape.quantization})
    model.config.save_pretrained(folder)


def _fill(tensor: torch.Tensor, deviation: float, seed: int) -> None:
    """Repeats one run of noise, which is much quicker than drawing a billion values."""
    noise = (NOISE.roll(7919 * seed) * deviation).to(tensor.dtype)
    for piece in tensor.view(-1).split(len(noise)):
        piece.copy_(noise[: len(piece)])


def _as_published(name: str, tensor: torch.Tensor, method: str | None) -> dict[str, torch.Tensor]:
    if method == "fp8" and "_proj" in name:
        *stack, outputs, inputs = tensor.shape
        scales = torch.full((*stack, math.ceil(outputs / BLOCK), math.ceil(inputs / BLOCK)), 2.0**-12)
        return {name: (tensor * 2**12).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    if method == "mxfp4" and tensor.ndim == 3:
        experts, inputs, outputs = tensor.shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        return {f"{name}_blocks": codes, f"{name}_scales": torch.full(codes.shape[:-1], 119, dtype=torch.uint8)}
    return {name: tensor}
