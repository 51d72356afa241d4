"""Writes a trained head in the layout of the `speculators` package, which vLLM reads too."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from kvbaton_engine.models.registry import FAMILIES
from kvbaton_engine.training.corpus import Corpus
from kvbaton_engine.training.heads.base import DRAFTS, TorchHead

# Each draft reads the whole LM head, so a rare token costs more than it gains.
COVERAGE = 0.96  # of the answers' tokens
VOCABULARY_STEP, MOST_TOKENS = 1024, 32000


def draft_vocabulary(corpus: Corpus, vocab_size: int) -> Tensor:
    """The target's ids of the commonest tokens, in order."""
    counts, ranked = corpus.ranked_tokens(vocab_size)
    needed = int((counts.cumsum(0) < COVERAGE * counts.sum()).sum())
    return ranked[: min(MOST_TOKENS, (needed // VOCABULARY_STEP + 1) * VOCABULARY_STEP)].sort().values


@torch.no_grad()
def write_head(folder: Path, head_type: str, head: TorchHead, token_ids: Tensor, model: str) -> None:
    arch = head.target.architecture
    tensors = head.published(head.target.lm_head[token_ids.to(head.target.lm_head.device)])
    tensors = {name: tensor.to("cpu", torch.bfloat16, copy=True).contiguous() for name, tensor in tensors.items()}
    if len(token_ids) < arch.vocab_size:
        tensors["d2t"] = token_ids - torch.arange(len(token_ids))
        tensors["t2d"] = torch.zeros(arch.vocab_size, dtype=torch.bool).index_fill(0, token_ids, True)
    config: dict[str, Any] = head.config() | {
        "speculators_model_type": head_type,
        "speculators_config": {
            "algorithm": head_type,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DRAFTS}],
            "verifier": {"name_or_path": model, "architectures": FAMILIES[arch.family].architectures[:1]},
        },
        "dtype": "bfloat16",
        "draft_vocab_size": len(token_ids),
    }
    config["transformer_layer_config"] |= {
        "num_hidden_layers": 1,
        "hidden_size": arch.hidden_size,
        "hidden_act": "silu",
        "vocab_size": arch.vocab_size,
        "max_position_embeddings": arch.max_positions,
        "rms_norm_eps": arch.norm_eps,
        "rope_theta": head.rope.theta,
    }
    # A server may start on the folder while a resumed run writes to it.
    partial = folder / "partial"
    partial.write_bytes(save(tensors, {"format": "pt"}))
    partial.replace(folder / "model.safetensors")
    partial.write_text(json.dumps(config, indent=2) + "\n")
    partial.replace(folder / "config.json")
