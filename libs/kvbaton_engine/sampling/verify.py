"""Turns a step's logits into committed tokens. An answer with no drafts is the case of one round.

Each round picks one token for every answer still going, from its committed state, and commits it. An answer
goes on to its next row only if the token is its draft. So a grammar or a penalty never sees a token that is later
taken back, and a stop inside a run of accepted drafts is found exactly where plain decoding would find it.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.v1.job_pb2 import Failure
from kvbaton_engine.backends.base import Draw, Logits, Noise
from kvbaton_engine.grammar.hosting import Masks
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import Proposal

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False, slots=True)
class Verdict:
    """What a step made of one answer and its drafts."""

    answer: Answer
    drafts: Proposal
    row: int = 0  # of the logits after the answer's last known token; each draft's follow
    masks: Masks | None = None  # for those rows, if it has a grammar
    tokens: list[int] = field(default_factory=list)
    accepted: int = 0
    error: RequestError | None = None

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Whatever goes wrong for one answer ends that answer alone."""
        try:
            yield
        except RequestError as error:
            self.error = error
        except Exception as error:
            log.exception("a request failed in the engine")
            self.error = RequestError(StatusCode.INTERNAL, f"the engine failed on this request: {error}")


def call_isolating_failures(call: Callable[[list[Item]], Result], items: Mapping[Verdict, Item]) -> Result:
    """Makes a batched call that can be repeated. If it raises, whoever is at fault fails, and it is made without them.

    If nobody is at fault, the fault is the engine's, and the last call raises.
    """
    try:
        return call(list(items.values()))
    except Exception:
        for verdict, item in items.items():
            with verdict.isolated():
                call([item])
        return call([item for verdict, item in items.items() if not verdict.error])


def verify(logits: Logits, verdicts: Sequence[Verdict], rejection_sampling: bool) -> None:
    going = verdicts
    while going:
        draws: dict[Verdict, Draw] = {}
        picks: list[tuple[Verdict, int | None]] = []
        for verdict in going:
            with verdict.isolated():
                at, drafts = len(verdict.tokens), verdict.drafts
                allowed = verdict.masks[at] if verdict.masks else None
                if isinstance(allowed, Failure):
                    raise RequestError.from_failure(allowed)
                draw = verdict.answer.draw(verdict.row + at, allowed)
                if rejection_sampling and at < len(drafts) and draw.sampling.temperature > 0:
                    picks.append((verdict, ratio_test(logits, draw, drafts, at)))
                else:
                    draws[verdict] = draw
        tokens = call_isolating_failures(logits.sample, draws)
        picks += zip([verdict for verdict in draws if not verdict.error], tokens, strict=True)
        going = [verdict for verdict, token in picks if _commit(verdict, token)]


def _commit(verdict: Verdict, token: int | None) -> bool:
    """Returns whether the answer's next row is good, as it is after an accepted draft."""
    answer, drafts, at = verdict.answer, verdict.drafts, len(verdict.tokens)
    with verdict.isolated():
        if token is None:
            message = "no token can be sampled: the model's logits are not finite, or every token is ruled out"
            raise RequestError(StatusCode.INTERNAL, message)
        answer.commit(token)
        verdict.tokens.append(token)
        if at < len(drafts) and token == drafts.tokens[at]:
            verdict.accepted += 1
            return not answer.finished
    return False


def ratio_test(logits: Logits, draw: Draw, drafts: Proposal, at: int) -> int | None:
    """Speculative sampling: keeps the draft with probability p/q, or else draws from what is left of p.

    p is the target's distribution after its grammar, so a forbidden draft is a rejection like any other.
    """
    p = logits.distribution(draw).astype(np.float64)
    if not p.any():
        return None
    token = drafts.tokens[at]
    if drafts.distributions:
        q = drafts.distributions[at]
    else:
        q = np.zeros(len(p), np.float32)
        q[token] = 1
    if _uniform(draw, Noise.TEST) * q[token] < p[token]:
        return token
    residual = np.cumsum(np.maximum(p - q, 0))
    if residual[-1] == 0:  # p and q differ by rounding alone
        residual = np.cumsum(p)
    return int(np.searchsorted(residual, _uniform(draw, Noise.RESIDUAL) * residual[-1], side="right"))


def _uniform(draw: Draw, noise: Noise) -> float:
    """In [0, 1), from a counter-based generator: like the sampler's noise, it has no state."""
    bits = np.random.Philox(key=draw.sampling.seed, counter=[0, draw.position, draw.choice, noise]).random_raw()
    return (int(bits) >> 11) / 2**53
