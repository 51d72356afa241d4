"""Logprobs from transformers, and how near to them ours must be."""

import torch
import transformers
from transformers import AutoModelForCausalLM

from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import forward, load_architecture
from kvbaton_engine.weights.registry import read_fp32
from support.torch_ops import TorchOps

TEXT = (
    "In a relay, the baton must change hands inside a zone of thirty metres. The outgoing runner starts early and "
    "does not look back, so that both are at full speed when they meet. A team that drops it seldom wins, however "
    "fast its four runners are on their own."
)


def _load(folder, dtype):
    transformers.logging.set_verbosity_error()  # it would list each tensor of a next-token layer as unexpected
    options = {"experts_implementation": "eager", "output_loading_info": True}  # its default refuses odd widths
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    assert not report["missing_keys"]  # it would make up those weights
    return model.requires_grad_(False)


def truth_and_rival(folder, tokens):
    """Logprobs from transformers in fp32, and in bf16."""
    models = (_load(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
    return tuple(model(torch.tensor([tokens])).logits[0].float().log_softmax(-1) for model in models)


def plain_weights(folder, arch):
    """Under the names that the model function uses."""
    checkpoint = open_checkpoint(folder, arch)
    readable = (name for name in checkpoint.sources if not name.endswith("_scales"))
    return {name: torch.from_numpy(read_fp32(checkpoint, name).copy()) for name in readable}


def on_torch_ops(folder, tokens):
    arch = load_architecture(folder)
    return forward(TorchOps(plain_weights(folder, arch), tokens, len(tokens), groups=arch.cache_groups), arch)["logits"]


def without_near_ties(folder, tokens, margin=0.07):
    """Changes each token for which some router's last pick is ahead of the next expert by less than `margin`.

    Any rounding may send such a token to the other expert, and luck would then decide who is nearer to the truth.
    """
    arch = load_architecture(folder)
    ops = TorchOps(plain_weights(folder, arch), torch.tensor(tokens), len(tokens), groups=arch.cache_groups)
    while True:
        ops.router_margins.clear()
        forward(ops, arch)
        near = (torch.stack(ops.router_margins) < margin).any(0)
        if not near.any():
            return ops.tokens.tolist()
        ops.tokens[near] = (ops.tokens[near] + 1) % arch.vocab_size


def assert_as_close_as_bf16(logits, truth, rival):
    ours = torch.as_tensor(logits).log_softmax(-1)
    our_errors, rival_errors = (ours - truth).abs(), (rival - truth).abs()
    print(f"mean error of a logprob: ours {our_errors.mean():.4f}, transformers' bf16 {rival_errors.mean():.4f}")
    assert our_errors.mean() <= rival_errors.mean()
    assert our_errors.amax(1).mean() <= rival_errors.amax(1).mean()
    # The single worst logprob is a matter of luck on both sides, but one wrong position would stand far out.
    assert our_errors.max() <= 1.5 * rival_errors.max()
