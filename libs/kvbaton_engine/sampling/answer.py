"""One choice of a job, and the only way for a token to enter it."""

from collections.abc import Sequence
from itertools import repeat

from kvbaton.text.detokenizer import TextStream
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED, Usage
from kvbaton.v1.job_pb2 import Choice, Token, Update
from kvbaton_engine.backends.base import Draw, Noise, TokenId
from kvbaton_engine.grammar.hosting import Constraint
from kvbaton_engine.grammar.matcher import Mask
from kvbaton_engine.sampling.prepared_job import PreparedJob, Tokens
from kvbaton_engine.sampling.token_counts import TokenCounts


class Answer:
    """A job's parameters and prompt, and the output committed so far.

    All other state is derived from those, by `commit`. So an answer that is rebuilt on another worker from the same
    tokens is the same answer. It holds no reference to its KV.
    """

    def __init__(self, prepared: PreparedJob, choice: Choice) -> None:
        self.job = job = prepared.job
        self.request = job.request or job.id
        self.index = choice.index
        self.tokens = Tokens(prepared.prompt)
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + job.stop.max_tokens
        self.finish_reason = FINISH_REASON_UNSPECIFIED
        self.cached_tokens: int | None = None  # set by the first prefill, wherever it ran
        self.drafts_proposed = 0
        self.drafts_accepted = 0
        # While the prompt is being scored: the scores so far.
        self.prompt_scores = [Token(id=self.tokens[0])] if job.score_prompt else None
        self.constraint = Constraint(prepared.guide, self.index, self.prompt_length) if prepared.guide else None

        self._sampling = job.sampling
        self._eos_ids = prepared.eos_ids
        self._stop_ids = prepared.stop_ids
        self._min_length = self.prompt_length + job.stop.min_tokens
        self._text = TextStream(prepared.text_rules) if prepared.text_rules else None
        self._counts = None if prepared.distinct_tokens is None else TokenCounts(prepared.distinct_tokens)

        if choice.HasField("usage"):
            self.inherit(choice.usage)
        for token in choice.output:
            self.commit(token)

    @property
    def finished(self) -> bool:
        return self.finish_reason != FINISH_REASON_UNSPECIFIED

    @property
    def output_length(self) -> int:
        return len(self.tokens.output)

    @property
    def first_logits(self) -> int:
        """The first position whose logits are still needed. KV before it may come from a cache."""
        return len(self.tokens if self.prompt_scores is None else self.prompt_scores) - 1

    def inherit(self, usage: Usage) -> None:
        """Copies the usage counts from the worker that had this answer before."""
        self.cached_tokens = usage.cached_tokens
        self.drafts_proposed = usage.draft_tokens_proposed
        self.drafts_accepted = usage.draft_tokens_accepted

    def draws(self, row: int, drafts: Sequence[TokenId] = (), masks: Sequence[Mask] | None = None) -> list[Draw]:
        """How to pick the next token from `row`, and from each later row the token that would follow one more draft.

        The drafts' values may not be known yet. With a grammar, there are no more draws than it has `masks`.
        """
        seen, draws = self._counts.table() if self._counts else None, []
        for ahead, allowed in zip(range(1 + len(drafts)), repeat(None) if masks is None else masks, strict=False):
            position = len(self.tokens) + ahead
            banned = self._too_early(allowed) if position < self._min_length else ()
            after = drafts[:ahead]
            draws.append(
                Draw(row + ahead, self._sampling, self.index, position, Noise.SAMPLE, seen, allowed, banned, after)
            )
        return draws

    def _too_early(self, allowed: Mask | None) -> Sequence[int]:
        """The stop tokens that `min_tokens` bans. Nothing is banned if the grammar allows only stop tokens."""
        if allowed is None:
            return self._stop_ids
        others = allowed.copy().view("uint32")
        for token in self._stop_ids:
            others[token // 32] &= ~(1 << token % 32) & 0xFFFFFFFF
        return self._stop_ids if others.any() else ()

    def draft_draw(self, row: int, ahead: int, noise: int) -> Draw:
        """How a drafter should guess the token that lies `ahead` past the next. The grammar is left to the target."""
        seen = self._counts.table() if self._counts else None
        return Draw(row, self._sampling, self.index, len(self.tokens) + ahead, noise, seen)

    def commit(self, token: int) -> None:
        """Advances penalties, stop checks and counts, for first tokens, plain ones and drafts alike."""
        self.tokens.output.append(token)
        if self._counts:
            self._counts.add(token)
        if self._text:
            self._text.push(token)

        if (
            token in self._stop_ids
            or (self._text and self._text.stopped_by is not None)
            or (self.constraint and token in self._eos_ids)
        ):
            self.finish_reason = FINISH_REASON_STOP
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = FINISH_REASON_LENGTH

    def report(self, tokens: list[Token]) -> Update:
        """Builds the Update that tells the router of `tokens`, which are the last ones committed."""
        scores, self.prompt_scores = self.prompt_scores, None
        return Update(
            job_id=self.job.id,
            choice=self.index,
            offset=self.output_length - len(tokens),
            tokens=tokens,
            finish_reason=self.finish_reason,
            prompt=scores,
            usage=Usage(
                prompt_tokens=self.prompt_length,
                cached_tokens=self.cached_tokens or 0,
                completion_tokens=self.output_length,
                draft_tokens_proposed=self.drafts_proposed,
                draft_tokens_accepted=self.drafts_accepted,
            ),
        )
