"""Drafts with a DFlash or DSpark head, which proposes a whole block in one pass.

Its context KV at a position comes from the target's states there, and so from no later token. A block's own KV is
scratch: it lies past `drafted`, where nothing is shared or handed off, and the next step's context overwrites it.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from kvbaton_engine.backends.base import Backend, DeviceStates, HeadFunction, Logits, Span, TokenId
from kvbaton_engine.kv_cache.pool import Region
from kvbaton_engine.models.block import backbone, confidence, context, lm_head, markov
from kvbaton_engine.models.block_head import BlockHead
from kvbaton_engine.sampling.proposal import NO_DRAFTS, Proposal
from kvbaton_engine.speculative.base import Ask, Guesses, guess_next
from kvbaton_engine.speculative.origins import Origins


def functions(head: BlockHead) -> list[HeadFunction]:
    optional: dict[HeadFunction, bool] = {markov: head.markov_rank > 0, confidence: head.confidence}
    return [context, backbone, lm_head, *(function for function, present in optional.items() if present)]


class BlockModel:
    def __init__(self, backend: Backend, head: BlockHead, kv: Sequence[Region], max_tokens: int) -> None:
        self.head = head
        self.max_tokens = max(max_tokens, head.block_size)  # in one pass
        self._model = backend.load_head(head, functions(head), kv, self.max_tokens)
        self._programs = self._model.programs
        self._groups = len(kv)
        self.digest, self.join = self._model.digest, self._model.join

    def store_context(self, spans: Sequence[Span], hidden: DeviceStates) -> None:
        """`hidden` has the target's captured states side by side, with a row for each token of the spans."""
        self._programs[context].launch(spans, hidden=hidden)

    def states(self, blocks: Sequence[Span], widths: Sequence[int]) -> DeviceStates:
        """Runs the blocks, and gives a row for each of the first `widths` drafts of each."""
        self._programs[backbone].launch(blocks)
        starts = accumulate((len(block.tokens) for block in blocks), initial=self.head.block_size - self.head.drafts)
        states = self._programs[backbone].states("state")
        return self.join([states[start : start + width] for start, width in zip(starts, widths, strict=False)])

    def base_logits(self, states: DeviceStates) -> Logits:
        """Over the draft vocabulary, and before the Markov head."""
        return self._programs[lm_head].forward(self._rows([0] * len(states)), state=states)

    def logits(self, base: Logits, rows: Sequence[int], previous: Sequence[TokenId]) -> Logits:
        """Those rows of `base`, by the target's token ids, plus any Markov bias for each `previous` token."""
        bias = self._programs[markov].forward(self._rows(previous)) if self.head.markov_rank else None
        return self._model.spread(base, rows, bias)

    def confidences(self, states: DeviceStates, previous: Sequence[TokenId]) -> NDArray[np.float32]:
        """Each draft's chance of being accepted if all before it are.

        The estimate does not depend on the draft itself.
        """
        self._programs[confidence].launch(self._rows(previous), state=states)
        log_odds = self._programs[confidence].result("log_odds")[:, 0]
        return np.asarray((1 + np.tanh(log_odds / 2)) / 2)  # the sigmoid, in a form that cannot overflow

    def _rows(self, tokens: Sequence[TokenId]) -> list[Span]:
        """A span with dummy positions and blocks, for a function that touches no KV."""
        return [Span(tokens, 0, [[0] * len(tokens)] * self._groups, len(tokens))]


class BlockDrafter:
    def __init__(self, model: BlockModel, tokens_per_block: int, rejection_sampling: bool, confident: bool) -> None:
        """If `confident`, its proposals carry the confidence head's estimates, which are read from the device."""
        self._model = model
        self._origins = Origins(tokens_per_block)
        self._rejection_sampling = rejection_sampling
        self._confident = confident
        self._masks = [model.head.mask_token_id] * (model.head.block_size - 1)

    def propose(self, asks: Sequence[Ask], active: bool) -> list[Proposal]:
        proposals: dict[Ask, Proposal] = {}
        if origins := self._origins.to_follow(asks):
            self._follow(origins)
        wanting = [ask for ask in origins if ask.width]
        most = self._model.max_tokens // self._model.head.block_size
        for first in range(0, len(wanting), most):
            proposals |= self._draft(wanting[first : first + most], origins)
        return [proposals.get(ask, NO_DRAFTS) for ask in asks]

    def _follow(self, origins: Mapping[Ask, int]) -> None:
        spans, hidden = [], []
        for ask, origin in origins.items():
            start = max(ask.start, origin)
            spans.append(self._origins.span(ask, origin, [0] * (ask.end - start), start))
            hidden.append(ask.hidden[start - ask.start :])
        self._model.store_context(spans, self._model.join(hidden))
        self._origins.followed(origins)

    def _draft(self, asks: Sequence[Ask], origins: Mapping[Ask, int]) -> dict[Ask, Proposal]:
        """Drafts one block for each ask.

        A row can attend to the mask tokens after it, so the whole block is run however few drafts are wanted. It is cut
        short only at the answer's end.
        """
        anchors = {ask: ask.answer.tokens[ask.end] for ask in asks}
        blocks = [
            self._origins.span(ask, origins[ask], [anchor, *self._masks][: self._origins.room(ask)], ask.end)
            for ask, anchor in anchors.items()
        ]
        widths = [ask.width for ask in asks]
        states = self._model.states(blocks, widths)
        base = self._model.base_logits(states)

        first_rows = dict(zip(map(Guesses, asks), accumulate(widths, initial=0), strict=False))
        going = list(first_rows)
        while going:
            rows = [first_rows[g] + len(g.tokens) for g in going]
            previous = [g.tokens[-1] if g.tokens else anchors[g.ask] for g in going]
            going = guess_next(self._model.logits(base, rows, previous), going, self._rejection_sampling)

        if self._confident:
            drafted = self._model.join([states[first : first + len(g.tokens)] for g, first in first_rows.items()])
            previous = [token for g in first_rows for token in [anchors[g.ask], *g.tokens][:-1]]
            chances = iter(self._model.confidences(drafted, previous).tolist() if previous else ())
            for g in first_rows:
                g.confidences += [next(chances) for _ in g.tokens]
        return {g.ask: g.proposal() for g in first_rows}
