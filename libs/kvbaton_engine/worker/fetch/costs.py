"""Whether fetching is quicker than computing, by what the latest fetches from one kind of source took."""

from collections import deque

KEPT, TRUSTED = 16, 4  # measurements. The first fetches also pay for connecting
# Computing takes the worker from every other request, while a fetch delays only its own.
COMPUTE_WEIGHT = 2
RETRY_EVERY = 16  # refusals, after which it fetches anyway, to learn whether the source has become quicker


class FetchCosts:
    """Interference only ever adds time, so it goes by the quickest that it has seen."""

    def __init__(self) -> None:
        self._fetches: deque[tuple[int, float]] = deque(maxlen=KEPT)  # tokens and seconds
        self._refusals = 0

    def observe(self, tokens: int, seconds: float) -> None:
        self._fetches.append((tokens, seconds))

    def predict(self, tokens: int) -> float:
        """0 if it is not known. Small fetches are mostly latency, so they say little of one over twice their size."""
        if len(self._fetches) < TRUSTED or tokens > 2 * max(size for size, _ in self._fetches):
            return 0
        return min(seconds * max(1, tokens / size) for size, seconds in self._fetches)

    def favours_fetching(self, tokens: int, compute_s: float) -> bool:
        """`compute_s` is 0 on a worker that has not prefilled lately, which then fetches."""
        if not compute_s or self.predict(tokens) <= COMPUTE_WEIGHT * compute_s:
            return True
        self._refusals += 1
        return self._refusals % RETRY_EVERY == 0
