"""A smaller model with the target's vocabulary, run a token at a time over all of a step's sequences."""

from collections.abc import Sequence

from kvbaton_engine.backends.base import Model, Span
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.speculative.base import Ask, Guesses, guess_next


class DraftTarget:
    def __init__(self, model: Model, max_tokens: int, max_positions: int, rejection_sampling: bool) -> None:
        self._model = model
        self._max_tokens = max_tokens  # in one pass
        self._max_positions = max_positions
        self._rejection_sampling = rejection_sampling

    def propose(self, asks: Sequence[Ask], active: bool) -> list[Proposal]:
        guesses = {ask: Guesses(ask) for ask in asks}
        spans = self._catch_up([ask for ask in asks if active or ask.width])
        going = [guesses[ask] for ask, span in spans.items() if span.logit_rows]
        if spans:
            logits = self._model.forward(list(spans.values()))
            for ask, span in spans.items():
                ask.allocation.drafted = span.start + len(span.tokens)
        while going and (going := guess_next(logits, going, self._rejection_sampling)):
            # The KV of drafts is scratch. Accepted drafts are computed again in the next catch-up.
            going = [g for g in going if g.ask.allocation.drafted + len(g.tokens) <= self._max_positions]
            logits = self._model.forward([_last_guess(g) for g in going])
        return [guesses[ask].proposal() for ask in asks]

    def _catch_up(self, asks: Sequence[Ask]) -> dict[Ask, Span]:
        """Spans of the committed tokens that the draft model has not seen. Those furthest behind are served last."""
        spans, budget = {}, self._max_tokens
        for ask in sorted(asks, key=lambda ask: ask.end - ask.allocation.drafted):
            tokens, start = ask.answer.tokens, ask.allocation.drafted
            end = min(len(tokens) if ask.width else ask.end, start + budget)
            if start < end and len(tokens) <= self._max_positions and not ask.answer.finished:
                spans[ask] = Span(tokens[start:end], start, ask.allocation.draft_blocks, int(end == len(tokens)))
                budget -= end - start
        return spans


def _last_guess(guesses: Guesses) -> Span:
    allocation = guesses.ask.allocation
    return Span(guesses.tokens[-1:], allocation.drafted + len(guesses.tokens) - 1, allocation.draft_blocks, 1)
