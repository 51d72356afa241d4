"""Starting weights for DFlash and DSpark: the best linear guess from the last state and the anchor, and copying.

A copy head looks for positions that came after the anchor's token, and votes for the tokens there. Context KV is made
from states alone, so both a position's token and the one before it have to be read from the target's early state.
"""

import math

import torch
from torch import Tensor

from kvbaton_engine.training.batches import Batch
from kvbaton_engine.training.heads.base import DRAFTS
from kvbaton_engine.training.heads.dflash import HEAD_DIM, DFlashHead
from kvbaton_engine.training.heads.dspark import DSparkHead
from kvbaton_engine.training.heads.fitting import fit_scales, regress, rms, vote

EMBEDDING_SIZE = 0.01  # in the residual stream, whose own is about 1; a tied LM head reads it as a vote for itself
VOTE = 25.0  # what copying adds to a token's logit, if all attention is on it; a rare name starts far behind
_RAREST = 256
_OUTLIER = 10  # times the usual mean square of a state. An attention sink's is thousands of times the usual.


@torch.no_grad()
def initialise(head: DFlashHead, batch: Batch, tokens: Tensor, counts: Tensor) -> None:
    """Sets the starting weights. `tokens` are the commonest in the answers, and `counts` their frequencies."""
    # Answers only: the states at a sequence's start are thousands of times larger than the rest.
    states = batch.states[batch.rows + 1].float()
    fit_scales(head, states, tokens, counts)
    _fit_flag(head, tokens, counts)

    last = states[:, -1] / head.state_scales[-1]
    head.fc[:, -last.shape[1] :] += torch.linalg.eigh(last.T @ last)[1].flip(1).T[: len(head.fc)]
    _start_copying(head, _fit_readers(head, batch), tokens)
    _start_guessing(head, batch, head.normed(states[:, -1]) / head.final_scales)


def _fit_readers(head: DFlashHead, batch: Batch) -> Tensor:
    """Returns [code, hidden]: from a whitened embedding to the code that the position after that token has."""
    hidden, width = len(head.gain), head.code_width
    scaled = batch.states.float() / head.state_scales
    # Prompts count too, as much of what is copied comes from them.
    (at,) = ((batch.positions > 1) & (scaled.square().mean((1, 2)) < _OUTLIER)).nonzero(as_tuple=True)
    early, embedded = scaled[at, 0], head.embed(batch.tokens)
    own, before = embedded[at - 1, :width], head.normed(embedded[at - 2])
    before = before - before.mean(0)

    # Canonical correlation: the mixtures of the token before that are read best, compared with the error in them.
    reader = regress(early, before, ridge=0.002)
    read = early @ reader
    errors, axes = torch.linalg.eigh((before - read).T @ (before - read) / len(at))
    evened = axes * (errors + 0.3).rsqrt()
    code: Tensor = evened @ torch.linalg.eigh((read @ evened).T @ (read @ evened))[1].flip(1)[:, :width]
    code /= rms(read @ code).clamp(min=1e-6)

    head.readers[:-1, :hidden] = torch.cat([regress(early, own - own.mean(0), ridge=0.002), reader @ code], dim=1).T
    head.readers[-1] = regress(scaled[at].flatten(1), early.new_ones(len(at), 1))[:, 0]
    return code.T / rms(code) / math.sqrt(hidden)


def _start_copying(head: DFlashHead, code: Tensor, tokens: Tensor) -> None:
    width, own_at = head.code_width, len(head.fc)
    identity = torch.eye(HEAD_DIM, width, device=code.device)
    matched = identity[: int(head.slow.sum())]
    queries, keys, values = (w.view(head.copy_heads, HEAD_DIM, -1) for w in (head.copy_q, head.copy_k, head.copy_v))
    queries[:, head.slow] += 2 * matched @ code
    keys[:, head.slow, own_at + width : -1] += 2 * matched
    values[:, :, own_at : own_at + width] += identity
    head.copy_o.add_((VOTE / head.copy_heads * vote(head, tokens, width) @ identity.T).repeat(1, head.copy_heads))

    # A mask says nothing of what to look for, so it starts by looking at itself, and votes for nothing.
    mask = head.as_context(head.mask_token)
    key = head.copy_k @ mask
    _set_output(head.copy_q, head.embed(head.mask_token), 2 * key / rms(key))
    _set_output(head.copy_v, mask, torch.zeros_like(key))


def _set_output(weights: Tensor, x: Tensor, wanted: Tensor) -> None:
    """The least change to `weights` that takes `x` to `wanted`."""
    weights += (wanted - weights @ x).outer(x / x.square().sum())


def _start_guessing(head: DFlashHead, batch: Batch, wanted: Tensor) -> None:
    """One regression for all rows of a block, as they share the weights. `wanted` is the target's next state."""
    own_v, before_v = head.token_v.split_with_sizes([head.own_heads * HEAD_DIM, head.before_heads * HEAD_DIM])
    for values in (own_v, before_v):
        values += torch.eye(*values.shape, device=values.device)
    width = min(head.state_o.shape)
    context = head.context(batch.states[batch.rows].float())[:, :width]
    anchors = head.embed(batch.tokens[batch.rows])
    block = [anchors, *[head.embed(head.mask_token).expand_as(anchors)] * (DRAFTS - 1)]
    outputs = [head.state_o[:, :width], head.token_o]
    if isinstance(head, DSparkHead):
        outputs.append(head.markov_out)

    inputs, targets = [], []
    for row in range(DRAFTS):
        parts = [context, block[row] @ own_v.T, block[max(0, row - 1)] @ before_v.T]
        if isinstance(head, DSparkHead):
            parts.append(head.markov_codes(batch.tokens[batch.rows].roll(-row)))
        # Each row is taken less often than the one before, as its loss counts for less.
        (taken,) = (batch.ahead > row).nonzero(as_tuple=True)
        taken = taken[:: round(head.draft_weight**-row)]
        inputs.append(torch.cat(parts, dim=1)[taken])
        targets.append(wanted[taken + row])
    guess = regress(torch.cat(inputs), torch.cat(targets), ridge=0.1).T
    for output, part in zip(outputs, guess.split_with_sizes([o.shape[1] for o in outputs], dim=1), strict=True):
        output += part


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
