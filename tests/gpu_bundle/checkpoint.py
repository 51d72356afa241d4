"""Writes a random checkpoint, with a tokenizer, for a host that can download none.

PYTHONPATH=tests python tests/gpu_bundle/checkpoint.py qwen3-8b|tiny FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from support.tiny_tokenizer import EOS, VOCAB_SIZE, save_tokenizer

_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_KEYS += ("num_key_value_heads", "head_dim")
SHAPES = {"qwen3-8b": (151936, 4096, 12288, 36, 32, 8, 128), "tiny": (VOCAB_SIZE, 64, 192, 2, 4, 2, 16)}


def write(shape, folder):
    sizes = dict(zip(_KEYS, SHAPES[shape], strict=True))
    # With weights of this size attention is sharp, so wrong KV changes the tokens.
    spread = sizes["hidden_size"] ** -0.5
    config = Qwen3Config(**sizes, max_position_embeddings=40960, eos_token_id=EOS, initializer_range=spread)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    partial = folder.with_suffix(".partial")
    model.save_pretrained(partial, max_shard_size="4GB")
    save_tokenizer(partial)
    partial.rename(folder)


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
