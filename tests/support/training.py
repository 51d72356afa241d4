"""A model and prompts that a draft head can be trained on in seconds."""

from safetensors.torch import load_file, save_file

from support.checkpoints import make_checkpoint
from support.tiny_tokenizer import EOS


def make_learnable(folder):
    """A tiny Qwen3 whose answers are made of a few tokens. Like a real model's, its embeddings share a direction."""
    model = make_checkpoint(folder, "qwen3", num_hidden_layers=6)
    weights = load_file(model / "model.safetensors")
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0] = 4 * embedding.std() + 0.3 * embedding[:, 0]
    weights["lm_head.weight"][100:112] *= 12
    weights["lm_head.weight"][EOS] = 5 * weights["lm_head.weight"][EOS + 1]
    save_file(weights, model / "model.safetensors")
    return model


def write_prompts(folder):
    prompts = folder / "prompts.txt"
    prompts.write_text("".join(f"What follows {number}?\n" for number in range(200)))
    return prompts
