"""Predicts whether fetching KV is quicker than computing it, from recent fetches from one kind of source."""

from collections import deque

# How many measurements are kept, and how many a prediction needs, since the first fetches also pay for connecting.
KEPT, TRUSTED = 16, 4
# Compute time counts this many times over, since it delays every request, while a fetch delays only its own.
COMPUTE_WEIGHT = 2
RETRY_EVERY = 16  # after this many refusals it fetches anyway, to learn whether the source has become quicker


class FetchCosts:
    """Predicts from the quickest recent fetch, since interference only adds time."""

    def __init__(self) -> None:
        self._fetches: deque[tuple[int, float]] = deque(maxlen=KEPT)  # tokens and seconds
        self._refusals = 0

    def observe(self, tokens: int, seconds: float) -> None:
        self._fetches.append((tokens, seconds))

    def predict(self, tokens: int) -> float:
        """The predicted seconds for a fetch, or 0 if that is not known.

        Small fetches are mostly latency, so they say little about one that is over twice their size.
        """
        if len(self._fetches) < TRUSTED or tokens > 2 * max(size for size, _ in self._fetches):
            return 0
        return min(seconds * max(1, tokens / size) for size, seconds in self._fetches)

    def favours_fetching(self, tokens: int, compute_s: float) -> bool:
        """Whether to fetch. `compute_s` is 0 on a worker that has not prefilled lately, which then always fetches."""
        if not compute_s or self.predict(tokens) <= COMPUTE_WEIGHT * compute_s:
            return True
        self._refusals += 1
        return self._refusals % RETRY_EVERY == 0
