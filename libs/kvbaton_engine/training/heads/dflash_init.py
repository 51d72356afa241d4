"""Starting weights for DFlash and DSpark: the best linear guess from the last state and the anchor, and copying.

A context vector starts as the leading components of three things: the target's last state, the position's token, and
the token before it. Half of the copy heads look for the anchor's token, and vote for what the target predicted there.
The others look for a position that came after the anchor's token, and vote for that position's token.
"""

import torch
from torch import Tensor

from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.heads.dflash import HEAD_DIM, DFlashHead
from kvbaton_engine.training.heads.fitting import fit_scales, regress, rms, vote

EMBEDDING_SIZE = 0.25  # in the residual stream, whose own is about 1
PREDICTION_VOTE = 0.6  # the share of an earlier state that a match adds
COPY_VOTES = 2  # more than one, as a token is only roughly known from the states at its position and the next
_RAREST = 256


@torch.no_grad()
def initialise(head: DFlashHead, batch: Batch, tokens: Tensor, counts: Tensor) -> None:
    """`tokens` are the commonest in the answers, and `counts` say how common."""
    hidden, device = len(head.gain), tokens.device
    # Answers only: the states at a sequence's start are thousands of times larger than the rest.
    states = batch.states[batch.rows + 1].float()
    fit_scales(head, states, tokens, counts)
    _fit_flag(head, tokens, counts)

    state_width, own_width = 2 * hidden // 3, hidden // 5
    before_width = hidden - 1 - state_width - own_width
    own_at, before_at = state_width, state_width + own_width
    scaled = states / head.state_scales
    axes = torch.linalg.eigh(scaled[:, -1].T @ scaled[:, -1])[1].flip(1)[:, :state_width]
    head.fc[:state_width, -hidden:] += axes.T
    own, before = head.embed(batch.tokens[batch.rows]), head.embed(batch.tokens[batch.rows - 1])
    wanted = torch.cat([own[:, :own_width], before[:, :before_width], own.new_ones(len(own), 1)], dim=1)
    readers = regress(scaled.flatten(1), wanted).T
    head.fc[own_at:].mul_(0.3).add_(readers[:-1])
    head.context_flag.copy_(readers[-1])

    own_values = head.own_heads * HEAD_DIM
    head.token_v += torch.cat(
        [torch.eye(n, hidden, device=device) for n in (own_values, len(head.token_v) - own_values)]
    )
    width = min(head.state_o.shape)
    inputs = torch.cat(
        [head.context(batch.states[batch.rows].float())[:, :width], own @ head.token_v[:own_values].T], 1
    )
    guess = regress(inputs, head.normed(states[:, -1]) / head.final_scales).T
    head.state_o[:, :width] += guess[:, :width]
    head.token_o[:, :own_values] += guess[:, width:]

    half = head.copy_heads // 2
    queries, keys = (weights.view(2, half, HEAD_DIM, hidden) for weights in (head.copy_q, head.copy_k))
    for kind, (at, size) in enumerate([(own_at, own_width), (before_at, before_width)]):
        # A token's code is a few random mixtures of its leading components, different for each head.
        for query, key in zip(queries[kind], keys[kind], strict=True):
            code = torch.nn.init.orthogonal_(states.new_empty(int(head.slow.sum()), size))
            query[head.slow, :size] += 2 * code
            key[head.slow, at : at + size] += 2 * code
    values, outputs = head.copy_v.view(2, -1, hidden), head.copy_o.view(hidden, 2, -1)
    predicted, copied = min(half * HEAD_DIM, state_width), min(half * HEAD_DIM, own_width)
    values[0, :predicted, :predicted] += torch.eye(predicted, device=device)
    outputs[:, 0, :predicted] += PREDICTION_VOTE * axes[:, :predicted]
    values[1, :copied, own_at : own_at + copied] += torch.eye(copied, device=device)
    outputs[:, 1, :copied] += COPY_VOTES * vote(head, tokens, copied)


def _fit_flag(head: DFlashHead, tokens: Tensor, counts: Tensor) -> None:
    """A trained model's embeddings lie well to one side of the origin, so some direction is positive for them all."""
    weights = (counts[:, None] + 1) ** 0.25
    weights /= rms(weights)
    flag = head.whitening @ regress(head.embed(tokens) * weights, weights)[:, 0]
    head.flag.copy_(flag / flag.norm())
    embedding = head.target.embedding[tokens].float()
    head.residual_scale.copy_(rms(embedding) / EMBEDDING_SIZE)
    # Any rare token can be the mask. An ordinary one is better than a reserved one, whose embedding was never trained.
    error = (head.normed(embedding[-_RAREST:]) @ flag - 1).abs()
    head.mask_token.copy_(tokens[-_RAREST:][error.argmin()])
