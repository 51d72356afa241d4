"""Draft models for the tiny checkpoints."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def blurred_copy(model, folder, noise=0.06, **config_overrides):
    """The model with noise on its weights: a drafter that is often right, and often not."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    generator, weights = torch.Generator().manual_seed(0), load_file(folder / "model.safetensors")
    for tensor in weights.values():
        tensor *= 1 + noise * torch.randn(tensor.shape, generator=generator)
    save_file(weights, folder / "model.safetensors")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | config_overrides))
    return folder


def draft_target(folder, width=3, **keys):
    keys = {"decoding_type": "DraftTarget", "speculative_model": str(folder), "max_draft_len": width} | keys
    return {"speculative_config": {"adaptive": False} | keys}


def mtp(width=3, **keys):
    return ngram(width, decoding_type="MTP", **keys)


def suffix_automaton(width=3, **keys):
    return ngram(width, decoding_type="SA", **keys)


def ngram(width=3, **keys):
    return {"speculative_config": {"decoding_type": "NGram", "max_draft_len": width, "adaptive": False} | keys}
