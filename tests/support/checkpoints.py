"""Tiny random checkpoints of each family, with a tokenizer and a chat template, and one small real model."""

import shutil
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from support.tiny_tokenizer import EOS, VOCAB_SIZE, save_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
FAMILIES = {
    "llama": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}


@cache
def smol_folder() -> Path:
    """SmolLM2-135M-Instruct, downloaded only if the hub's cache lacks it."""
    patterns = ["model.safetensors", "config.json", "generation_config.json", *TOKENIZER_FILES]
    try:
        folder = Path(snapshot_download(SMOL, allow_patterns=patterns, local_files_only=True))
        if all((folder / name).is_file() for name in patterns):
            return folder
    except LocalEntryNotFoundError:
        pass
    return Path(snapshot_download(SMOL, allow_patterns=patterns))


def make_checkpoint(folder, family="llama", seed=0, sharded=False, **config_overrides) -> Path:
    """Writes a bf16 checkpoint to `folder`. The same seed gives the same weights, sharded or not."""
    # Imported here, as they take seconds and most users of this module only want `smol_folder`.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **(SHAPE | FAMILIES[family] | config_overrides))
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "norm" in name:
                parameter.copy_(1 + 0.2 * noise)
            elif name.endswith("bias"):
                parameter.copy_(0.3 * noise)
            else:
                # The usual initialisation predicts from the last token alone. At this scale attention is sharp
                # and outweighs the embedding, so wrong KV changes the tokens.
                gain = 2.0 if any(part in name for part in ("embed", "lm_head", "o_proj")) else 1.4
                parameter.copy_(gain * noise / parameter.shape[1] ** 0.5)
        if not config.tie_word_embeddings:
            model.lm_head.weight[EOS] = 0  # so that a greedy answer never ends by chance

    folder = Path(folder)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="50KB" if sharded else "1GB")
    save_tokenizer(folder)
    return folder


def make_checkpoint_with_real_tokenizer(folder, **config_overrides) -> Path:
    """With SmolLM2's 49,152 tokens, for which the requests of `support.heavy` are sized."""
    folder = make_checkpoint(folder, vocab_size=49152, **config_overrides)
    for name in TOKENIZER_FILES:
        shutil.copyfile(smol_folder() / name, folder / name)
    return folder
