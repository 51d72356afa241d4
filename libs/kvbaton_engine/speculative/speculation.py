"""Runs a drafter for the step loop, and checks its output. A faulty drafter can only cost drafts, never an answer."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvbaton_engine.backends.base import DeviceStates
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import NO_DRAFTS, Proposal
from kvbaton_engine.sampling.verify import Verdict
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.speculative.base import NO_STATES, Ask, Drafter
from kvbaton_engine.speculative.width import AdaptiveWidth

log = logging.getLogger(__name__)


@dataclass
class Speculation:
    drafter: Drafter
    max_draft_len: int
    max_seq_len: int
    vocab_size: int
    rejection_sampling: bool = False
    adaptive: AdaptiveWidth | None = None
    captured: Sequence[int] = ()  # the target's layers whose inputs the drafter reads
    # Each chunk's captured hidden states, kept from the runner's step until `draft`.
    hidden: dict[Chunk, DeviceStates] = field(default_factory=dict)
    _failures: int = 0

    def observe(self, step: Mapping[Verdict, Chunk]) -> None:
        """Tells the adaptive width how many drafts a step has accepted."""
        if self.adaptive:
            for verdict, chunk in step.items():
                if chunk.drafts and chunk.outcome.sampled:
                    self.adaptive.observe_verdict(len(chunk.drafts), verdict.accepted, chunk.drafts.confidences)

    def draft(self, chunks: Sequence[Chunk]) -> None:
        """After a step has run, sets each chunk's `outcome.proposal` to the drafts for its answer's next step."""
        hidden = {chunk: self.hidden.pop(chunk, NO_STATES)[: chunk.outcome.computed - chunk.start] for chunk in chunks}
        if not (chunks := [chunk for chunk in chunks if not chunk.outcome.failed]):
            return
        width = self.adaptive.choose(len(chunks)) if self.adaptive else self.max_draft_len
        asks = [
            Ask(c.answer, c.allocation, c.start, c.outcome.computed, self._width(c, width), hidden[c]) for c in chunks
        ]
        began = time.perf_counter()
        try:
            proposals = [
                self._cut(ask, proposal).checked(self.vocab_size) if ask.width else NO_DRAFTS
                for ask, proposal in zip(asks, self.drafter.propose(asks, active=width > 0), strict=True)
            ]
        except Exception:
            self._failures += 1
            if self._failures.bit_count() == 1:  # log only at powers of two
                log.exception("the drafter has failed %d times; those steps went without drafts", self._failures)
            return
        for chunk, proposal in zip(chunks, proposals, strict=True):
            if chunk.outcome.sampled:
                chunk.outcome.proposal = proposal

        widths = [ask.width for ask in asks]
        # A GPU may still be drafting at this point. The rest of that time is counted as part of the next step.
        if self.adaptive and any(widths) and not any(chunk.prefills for chunk in chunks):
            self.adaptive.observe_drafting(widths, [len(p) for p in proposals], time.perf_counter() - began)

    def cut_handed_off(self, answer: Answer, proposal: Proposal) -> Proposal:
        """Trims the drafts of a handoff, since ctx cannot tell how many this worker can afford.

        Any thread may call it.
        """
        return proposal.first(self.adaptive.width or int(answer.job.always_draft)) if self.adaptive else proposal

    def _cut(self, ask: Ask, proposal: Proposal) -> Proposal:
        count = ask.width
        if self.adaptive and proposal.confidences:
            count = min(count, max(self.adaptive.worth_verifying(proposal.confidences), ask.answer.job.always_draft))
        return proposal.first(count)

    def _width(self, chunk: Chunk, chosen: int) -> int:
        answer = chunk.answer
        wanted = chosen or int(answer.job.always_draft)
        if not wanted or answer.finished or not chunk.outcome.sampled:
            return 0
        # The next step yields one token more than it has drafts, and all must fit.
        room = min(answer.max_length, self.max_seq_len) - len(answer.tokens) - 1
        return max(0, min(room, wanted))
