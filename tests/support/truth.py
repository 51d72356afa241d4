"""Logprobs from transformers, and how near to them ours must be."""

import torch
from transformers import AutoModelForCausalLM

TEXT = (
    "In a relay, the baton must change hands inside a zone of thirty metres. The outgoing runner starts early and "
    "does not look back, so that both are at full speed when they meet. A team that drops it seldom wins, however "
    "fast its four runners are on their own."
)


def _load(folder, dtype):
    options = {"experts_implementation": "eager", "output_loading_info": True}  # its default refuses odd widths
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    assert not report["missing_keys"]  # it would make up those weights
    return model.requires_grad_(False)


def truth_and_rival(folder, tokens):
    """Logprobs from transformers in fp32, and in bf16."""
    models = (_load(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
    return tuple(model(torch.tensor([tokens])).logits[0].float().log_softmax(-1) for model in models)


def without_near_ties(folder, tokens, margin=0.07):
    """Changes each token for which some router's last pick is ahead of the next expert by less than `margin`.

    Any rounding may send such a token to the other expert, and luck would then decide who is nearer to the truth.
    """
    model, tokens = _load(folder, torch.float32), torch.tensor([tokens])
    top_k = model.config.num_experts_per_tok
    while True:
        ranked = torch.stack(model(tokens, output_router_logits=True).router_logits).topk(top_k + 1).values
        near = (ranked[..., -2] - ranked[..., -1] < margin).any(0)
        if not near.any():
            return tokens[0].tolist()
        tokens[0, near] += 1


def assert_as_close_as_bf16(logits, truth, rival):
    ours = torch.as_tensor(logits).log_softmax(-1)
    our_errors, rival_errors = (ours - truth).abs(), (rival - truth).abs()
    print(f"mean error of a logprob: ours {our_errors.mean():.4f}, transformers' bf16 {rival_errors.mean():.4f}")
    assert our_errors.mean() <= rival_errors.mean()
    assert our_errors.amax(1).mean() <= rival_errors.amax(1).mean()
    # The single worst logprob is a matter of luck on both sides, but one wrong position would stand far out.
    assert our_errors.max() <= 1.5 * rival_errors.max()
