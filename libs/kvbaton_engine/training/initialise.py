"""A head's starting weights, built by hand to do two things that a short run has too little data to discover.

A token reaches the head through attention alone, so one query head of each KV head looks at its own position. Answers
repeat their prompts and themselves, so another looks for earlier places that had the same token, and votes for what
came next.
"""

import torch
from torch import Tensor

from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.module import TorchHead

OWN_SCORE, MATCH_SCORE = 9.5, 10.0  # attention logits
VOTE = 2.5  # added to the logit of the token that came next
FAST_SHARE = 3 / 8  # of a key's rotary pairs; the others turn less than a thousandth of a radian for each position


@torch.no_grad()
def initialise(head: TorchHead, batch: Batch, tokens: Tensor, counts: Tensor) -> None:
    """`tokens` are the commonest in the answers, and `counts` say how common."""
    arch = head.target.architecture
    hidden, size = arch.hidden_size, arch.head_dim
    # Answers only: the states at a sequence's start are thousands of times larger than the rest.
    states = batch.states[batch.rows + 1].float()
    _fit_scales(head, states, tokens, counts)
    head.fc[:, -hidden:] += torch.eye(hidden, device=states.device)  # the state starts as the target's last

    fast = torch.arange(size, device=states.device) % (size // 2) < FAST_SHARE * (size // 2)
    slow = ~fast
    # A token's code is a few random components of its embedding. The state carries its own token's in `carrier`.
    code, carrier = (torch.linalg.qr(states.new_empty(hidden, int(slow.sum())).normal_())[0] for _ in range(2))
    head.fc.sub_(carrier @ (carrier.T @ head.fc))
    head.fc[:, :hidden] += (
        carrier @ _regress(states[:, 0] / head.state_scales[0], head.embed(batch.tokens[batch.rows]) @ code).T
    )
    state_size = _rms(head.fuse(states))

    # Inputs are the embedding, then the state. Codes have unit variance, so a match scores its length times both gains.
    keys, queries = head.k.view(head.kv_heads, size, -1), head.q.view(head.kv_heads, -1, size, 2 * hidden)
    own = states.new_empty(head.kv_heads, int(fast.sum()), hidden).normal_() / hidden**0.5
    own_gain = (OWN_SCORE * size**0.5 / fast.sum()).sqrt()
    match_gain = (MATCH_SCORE * size**0.5 / slow.sum()).sqrt()
    keys[:, fast, :hidden] += own_gain * own
    queries[:, 0, fast, :hidden] += own_gain * own
    keys[:, slow, hidden:] += match_gain * state_size * carrier.T
    queries[:, -1, slow, :hidden] += match_gain * code.T

    # Values are the next token's leading components, and the vote is the state that best raises that token's logit.
    components = min(len(head.v), hidden)
    head.v[:components, :components] += torch.eye(components, device=states.device)
    readout = head.target.lm_head[tokens].float() * head.final_scales * head.target.norm  # [token, hidden]
    values = head.embed(tokens) @ torch.eye(hidden, len(head.v), device=states.device)
    vote = _regress(readout / _rms(readout), values) / _rms(readout)  # [hidden, value]
    outputs = head.o.view(hidden, head.kv_heads, -1, size)
    outputs[:, :, -1] += (VOTE / components * vote).view(hidden, head.kv_heads, size)


def _fit_scales(head: TorchHead, states: Tensor, tokens: Tensor, counts: Tensor) -> None:
    head.state_scales.copy_(states.square().mean(0).sqrt().clamp(min=1e-6))
    head.final_scales.copy_(head.normed(states[:, -1]).square().mean(0).sqrt().clamp(min=1e-6))
    embedded, weights = head.normed(head.target.embedding[tokens].float()), (counts + 1).sqrt()
    variances, axes = torch.linalg.eigh(embedded.T * (weights / weights.sum()) @ embedded)
    head.whitening.copy_((axes * (variances + 0.01 * variances.mean()).rsqrt()).flip(1))


def _regress(inputs: Tensor, targets: Tensor) -> Tensor:
    """The ridge regression of one on the other, for inputs of about unit variance."""
    moments = inputs.T @ inputs / len(inputs) + 0.02 * torch.eye(inputs.shape[1], device=inputs.device)
    solution: Tensor = torch.linalg.solve(moments, inputs.T @ targets / len(inputs))
    return solution


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()
