"""Turns a step's logits into committed tokens. An answer with no drafts is the case of one row.

Each row is sampled as if the drafts before it had been committed, and its token counts only if they all are. Tokens
are then committed one by one. So a stop inside a run of accepted drafts is found exactly where plain decoding finds it.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.v1.job_pb2 import Failure, Token
from kvbaton_engine.backends.base import Logits, Ruling, Trial
from kvbaton_engine.grammar.hosting import Masks
from kvbaton_engine.grammar.matcher import Mask
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import Proposal

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False, slots=True)
class Verdict:
    """One answer's drafts in a step, and the result of verifying them."""

    answer: Answer
    drafts: Proposal
    rows: range = range(0)  # this answer's rows of the step's logits
    next_row: int | None = None  # the row that predicts the next token, if one is due; the drafts' rows follow it
    masks: Masks | None = None  # for that row and the later ones, if it has a grammar
    tokens: list[Token] = field(default_factory=list)
    accepted: int = 0
    error: RequestError | None = None

    def fail(self, error: Exception) -> None:
        """Whatever goes wrong for one answer ends that answer alone."""
        if not isinstance(error, RequestError):
            log.error("a request failed in the engine", exc_info=error)
            error = RequestError(StatusCode.INTERNAL, f"the engine failed on this request: {error}")
        self.error = error


def call_isolating_failures(call: Callable[[list[Item]], Result], items: Mapping[Verdict, Item]) -> Result:
    """Makes a batched call. If it raises, tries each item alone, fails those that raise, and retries without them.

    `call` must be safe to repeat. If no single item is at fault, the engine is, and the last call raises.
    """
    try:
        return call(list(items.values()))
    except Exception:
        for verdict, item in items.items():
            try:
                call([item])
            except Exception as error:
                verdict.fail(error)
        return call([item for verdict, item in items.items() if not verdict.error])


def verify(logits: Logits, verdicts: Sequence[Verdict], rejection_sampling: bool) -> None:
    """Scores the prompts that ask for it, and commits the tokens that are due. This is where a step waits."""
    trials = {}
    for verdict in verdicts:
        try:
            trials[verdict] = _trial(verdict, rejection_sampling)
        except Exception as error:
            verdict.fail(error)
    rulings = call_isolating_failures(logits.verify, trials)
    for verdict, ruling in zip([verdict for verdict in trials if not verdict.error], rulings, strict=True):
        try:
            _commit(verdict, ruling)
        except Exception as error:
            verdict.fail(error)


def _trial(verdict: Verdict, rejection_sampling: bool) -> Trial:
    answer, job, drafts = verdict.answer, verdict.answer.job, verdict.drafts
    trial = Trial(verdict.rows.start)
    if job.HasField("top_logprobs"):
        trial.logprobs, trial.top, trial.processed = True, job.top_logprobs, job.processed_logprobs
    if (scores := answer.prompt_scores) is not None:
        trial.prompt = answer.tokens[len(scores) : len(scores) + len(verdict.rows)]
        trial.prompt_top = job.prompt_top_logprobs
    if verdict.next_row is not None:
        trial.draws = answer.draws(verdict.next_row, drafts.tokens, _usable(verdict.masks) if verdict.masks else None)
        trial.drafts = drafts.tokens
        if rejection_sampling and job.sampling.temperature > 0:
            trial.ratio_tests, trial.distributions = len(drafts), drafts.distributions
    return trial


def _usable(masks: Masks) -> list[Mask]:
    """The masks without the failure that may end their list."""
    return [mask for mask in masks if not isinstance(mask, Failure)]


def _commit(verdict: Verdict, ruling: Ruling) -> None:
    answer = verdict.answer
    if answer.prompt_scores is not None:
        answer.prompt_scores += ruling.prompt
    for token in ruling.tokens:
        answer.commit(token.id)
        verdict.tokens.append(token)
        if answer.finished:
            break
    verdict.accepted = reached = min(ruling.accepted, len(verdict.tokens))
    if answer.finished or reached < len(verdict.tokens):
        return
    # The answer has come to a row that gave no token.
    if ruling.failed:
        message = "no token can be sampled: the model's logits are not finite, or every token is ruled out"
        raise RequestError(StatusCode.INTERNAL, message)
    if verdict.masks and reached < len(verdict.masks) and isinstance(failure := verdict.masks[reached], Failure):
        raise RequestError.from_failure(failure)
