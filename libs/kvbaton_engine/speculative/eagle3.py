"""Drafts with an EAGLE-3 head, or with a checkpoint's next-token layer, which is run in the same way.

The KV at position i comes from the target's state at i and token i + 1.
"""

from collections.abc import Sequence

from kvbaton_engine.backends.base import Backend, DeviceStates, HeadFunction, Logits, Span
from kvbaton_engine.kv_cache.pool import Region
from kvbaton_engine.models.eagle3 import eagle3, fuse
from kvbaton_engine.models.head_files import HeadFiles
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.speculative.base import Ask, Guesses, guess_next
from kvbaton_engine.speculative.origins import Origins

# A head's two functions. The first maps the target's states to the head's. The second maps a state and a token to
# logits and the next state.
Functions = tuple[HeadFunction, HeadFunction]
FUNCTIONS: Functions = (fuse, eagle3)


class Eagle3Model:
    def __init__(
        self, backend: Backend, head: HeadFiles, kv: Sequence[Region], max_tokens: int, functions: Functions = FUNCTIONS
    ) -> None:
        self._model = backend.load_head(head, functions, kv, max_tokens)
        self._fuse, self._layer = (self._model.programs[function] for function in functions)
        self.digest, self.join = self._model.digest, self._model.join

    def fuse(self, spans: Sequence[Span], hidden: DeviceStates) -> DeviceStates:
        """Maps the target's captured states to the head's own, with a row for each token of the spans."""
        self._fuse.launch(spans, hidden=hidden)
        return self._fuse.states("state")

    def forward(self, spans: Sequence[Span], states: DeviceStates) -> tuple[Logits, DeviceStates]:
        """For each logit row: logits by the target's token ids, and the state that goes with the token drawn."""
        rows = sum(span.logit_rows for span in spans)
        logits = self._model.spread(self._layer.forward(spans, state=states), range(rows))
        return logits, self._layer.states("state")[:rows]


class Eagle3:
    def __init__(self, model: Eagle3Model, tokens_per_block: int, rejection_sampling: bool) -> None:
        self._model = model
        self._origins = Origins(tokens_per_block)
        self._rejection_sampling = rejection_sampling

    def propose(self, asks: Sequence[Ask], active: bool) -> list[Proposal]:
        guesses = {ask: Guesses(ask) for ask in asks}
        if origins := self._origins.to_follow(asks):
            logits, states = self._follow(origins)
            going = [guesses[ask] for ask in origins if ask.width]
            while going and (wanting := guess_next(logits, going, self._rejection_sampling)):
                last_states = {g: states[row : row + 1] for row, g in enumerate(going)}
                # The KV of drafts is scratch. Accepted drafts are computed again from the target's states.
                spans = [
                    self._origins.span(g.ask, origins[g.ask], g.tokens[-1:], g.ask.end + len(g.tokens) - 1, 1)
                    for g in wanting
                ]
                logits, states = self._model.forward(spans, self._model.join([last_states[g] for g in wanting]))
                going = wanting
        return [guesses[ask].proposal() for ask in asks]

    def _follow(self, origins: dict[Ask, int]) -> tuple[Logits, DeviceStates]:
        """One pass over what the target has just computed. Its last row gives each first draft."""
        spans, hidden = [], []
        for ask, origin in origins.items():
            start = max(ask.start, origin)
            tokens = ask.answer.tokens[start + 1 : ask.end + 1]
            spans.append(self._origins.span(ask, origin, tokens, start, min(1, ask.width)))
            hidden.append(ask.hidden[start - ask.start :])
        results = self._model.forward(spans, self._model.fuse(spans, self._model.join(hidden)))
        self._origins.followed(origins)
        return results
