"""An EAGLE-3 head's starting weights, set to do two things that a short run has too little data to discover.

A token reaches the head through attention alone, so one query head of each KV head looks at its own position. Answers
repeat their prompts and themselves, so another looks for earlier places that had the same token, and votes for what
came next.
"""

import torch
from torch import Tensor

from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.heads.eagle3 import Eagle3Head
from kvbaton_engine.training.heads.fitting import fit_scales, regress, rms, vote

OWN_SCORE, MATCH_SCORE = 9.5, 10.0  # attention logits
VOTE = 15.0  # what copying adds to the logit of the token that came next; a rare name starts far behind


@torch.no_grad()
def initialise(head: Eagle3Head, batch: Batch, tokens: Tensor, counts: Tensor) -> None:
    """Sets the starting weights. `tokens` are the commonest in the answers, and `counts` their frequencies."""
    arch = head.target.architecture
    hidden, size = arch.hidden_size, arch.head_dim
    # Answers only: the states at a sequence's start are thousands of times larger than the rest.
    states = batch.states[batch.rows + 1].float()
    fit_scales(head, states, tokens, counts)
    head.fc[:, -hidden:] += torch.eye(hidden, device=states.device)  # the state starts as the target's last

    fast = head.rope.fast_dimensions(states.device)
    slow = ~fast
    # A token's code is a few random components of its embedding. The state carries its own token's in `carrier`.
    code, carrier = (torch.linalg.qr(states.new_empty(hidden, int(slow.sum())).normal_())[0] for _ in range(2))
    head.fc.sub_(carrier @ (carrier.T @ head.fc))
    head.fc[:, :hidden] += (
        carrier @ regress(states[:, 0] / head.state_scales[0], head.embed(batch.tokens[batch.rows]) @ code).T
    )
    state_size = rms(head.fuse(states))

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
    outputs = head.o.view(hidden, head.kv_heads, -1, size)
    outputs[:, :, -1] += VOTE * vote(head, tokens, len(head.v)).view(hidden, head.kv_heads, size)
