"""Runs the steps that the scheduler plans, on the engine's compute thread.

On a GPU, the host waits for the device once in each step, in `verify`. Drafting only queues work: the drafts stay on
the device as inputs of the next pass, and the host first sees them with that pass's tokens. The host reads them sooner
only if it needs their values: for a grammar, a handoff, or the first stage of a pipeline.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import accumulate
from time import perf_counter

from grpc import StatusCode

from kvbaton.setup_error import SetupError
from kvbaton.v1.common_pb2 import FINISH_REASON_LENGTH
from kvbaton.v1.job_pb2 import Sampling, Update
from kvbaton.v1.worker_pb2 import Counters
from kvbaton_engine.backends.base import DeviceStates, Draw, Logits, Model, Span, Trial, at_hand
from kvbaton_engine.grammar.hosting import Masks
from kvbaton_engine.kv_cache.block_table import BlockCopy
from kvbaton_engine.kv_cache.pool import Fence, KvPool
from kvbaton_engine.sampling.proposal import Proposal, read_proposals
from kvbaton_engine.sampling.verify import Verdict, call_isolating_failures, verify
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.step_costs import StepCosts
from kvbaton_engine.speculative.speculation import Speculation

# Sends a step to the worker's other ranks: the blocks to copy, and the spans to compute.
Tell = Callable[[Sequence[BlockCopy], Sequence[Span]], None]

# After its forward pass, a step waits for grammar masks for this share of the time that it has taken so far. It then
# goes on without the answers whose masks are late.
MASK_WAIT_SHARE, LEAST_MASK_WAIT_S = 0.5, 0.002


class Runner:
    def __init__(
        self,
        model: Model,
        kv: KvPool,
        speculation: Speculation | None,
        counters: Counters,
        costs: StepCosts,
        tell: Tell | None = None,
    ) -> None:
        self.speculation = speculation
        self.costs = costs
        self.reads_drafts = False  # whether to copy drafts to the host at once, to send to another worker or stage
        self._model = model
        self._kv = kv
        self._counters = counters
        self._tell = tell

    def announce(self, chunks: Sequence[Chunk]) -> None:
        """Sends a step to any other ranks. Steps must then be run exactly as announced, and in the same order."""
        if self._tell:
            self._tell(_copies(chunks), [_span(chunk) for chunk in chunks])

    def run(self, chunks: Sequence[Chunk]) -> None:
        """Computes the chunks, commits to their answers the tokens that follow, and fills in each one's outcome."""
        began = perf_counter()
        self._kv.copy(_copies(chunks))
        step = {Verdict(chunk.answer, chunk.drafts): chunk for chunk in chunks}
        spans = {verdict: _span(chunk) for verdict, chunk in step.items()}
        masks = self._request_masks(step)  # they are computed during the pass
        logits = self._forward(step, spans)
        if not all(each.done() for each in masks.values()):
            self._kv.flush()  # wait for the device, so that the masks get the whole time of the pass
        _collect_masks(step, masks, max(LEAST_MASK_WAIT_S, MASK_WAIT_SHARE * (perf_counter() - began)))

        verify(logits, _assign_rows(step, spans), bool(self.speculation and self.speculation.rejection_sampling))
        if not any(verdict.error for verdict in step):  # the time of a failed pass would mislead the cost model
            self.costs.observe(chunks, perf_counter() - began)
        if self.speculation:
            self.speculation.observe(step)
        if not self._tell and step and all(v.error and v.error.status is StatusCode.INTERNAL for v in step):
            self._test_self(chunks[0])
        self._kv.flush()
        for verdict, chunk in step.items():
            outcome = chunk.outcome
            outcome.computed = min(chunk.end + len(chunk.drafts), len(chunk.answer.tokens) - 1)
            outcome.goes_on = not (verdict.error or chunk.answer.finished)
            if verdict.error or outcome.sampled:
                outcome.update = self._report(verdict)

    def draft(self, chunks: Sequence[Chunk]) -> Fence | None:
        """Drafts for each answer's next step, after `run`.

        The step must wait for the returned fence before it retires.
        """
        assert self.speculation
        self.speculation.draft(chunks)
        if self.reads_drafts:
            for chunk, proposal in zip(chunks, self._read([c.outcome.proposal for c in chunks]), strict=True):
                chunk.outcome.proposal = proposal
        return self._kv.fence()

    def _read(self, proposals: list[Proposal]) -> list[Proposal]:
        return read_proposals(self._model, proposals, self.speculation.vocab_size) if self.speculation else proposals

    def _request_masks(self, step: Mapping[Verdict, Chunk]) -> dict[Verdict, Future[Masks]]:
        guided = {v: constraint for v, chunk in step.items() if chunk.samples and (constraint := v.answer.constraint)}
        if not guided:
            return {}
        for verdict, drafts in zip(guided, self._read([verdict.drafts for verdict in guided]), strict=True):
            verdict.drafts = drafts
        return {v: constraint.masks(v.answer.tokens, at_hand(v.drafts.tokens)) for v, constraint in guided.items()}

    def _forward(self, step: Mapping[Verdict, Chunk], spans: Mapping[Verdict, Span]) -> Logits:
        if self._tell:  # ranks run in lockstep, so this one cannot retry a pass without the failing request
            logits = self._model.forward(list(spans.values()))
        else:
            logits = call_isolating_failures(self._model.forward, spans)
        if self.speculation and self.speculation.captured:
            lengths = {step[verdict]: len(span.tokens) for verdict, span in spans.items() if not verdict.error}
            self.speculation.hidden |= self._hidden(lengths, self.speculation.captured)
        return logits

    def _test_self(self, failed: Chunk) -> None:
        """Called when every request in a step has failed. Runs a trivial pass, and ends the worker if that fails too.

        That pass is one token at position 0, so it reads no request's KV, which may be what made the step fail. The
        pool may be full, so it borrows the blocks that the failed chunk was writing to.
        """
        tables = failed.allocation.scratch_blocks(failed.start)
        try:
            with self._kv.borrow({group: table[-1] for group, table in tables.items()}):
                logits = self._model.forward([Span([0], 0, list(tables.values()), 1)])
                draw = Draw(0, Sampling(top_p=1, repetition_penalty=1), 0, 1)
                if logits.verify([Trial(0, draws=[draw], logprobs=True, top=1)])[0].failed:
                    raise ValueError("the model's logits are not finite")
        except Exception as error:
            raise SetupError(f"its passes fail, whatever the request: {error}") from error

    def _hidden(self, lengths: Mapping[Chunk, int], layers: Sequence[int]) -> dict[Chunk, DeviceStates]:
        states = self._model.states(*(f"hidden.{layer}" for layer in layers))
        ends = zip(lengths.items(), accumulate(lengths.values()), strict=True)
        return {chunk: states[end - length : end] for (chunk, length), end in ends}

    def _report(self, verdict: Verdict) -> Update:
        answer, drafts, tokens = verdict.answer, verdict.drafts, verdict.tokens
        if verdict.error:
            return Update(job_id=answer.job.id, choice=answer.index, failure=verdict.error.to_failure())
        self._counters.tokens_generated += len(tokens)
        if drafts:
            answer.drafts_proposed += len(drafts)
            answer.drafts_accepted += verdict.accepted
            self._counters.draft_tokens_proposed += len(drafts)
            self._counters.draft_tokens_accepted += verdict.accepted
        return answer.report(tokens)


def _span(chunk: Chunk) -> Span:
    tokens = [*chunk.answer.tokens[chunk.start : chunk.end], *chunk.drafts.tokens]
    logit_rows = max(0, chunk.start + len(tokens) - max(chunk.start, chunk.answer.first_logits))
    return Span(tokens, chunk.start, chunk.allocation.span_blocks(chunk.start, len(tokens)), logit_rows)


def _copies(chunks: Sequence[Chunk]) -> list[BlockCopy]:
    return [copy for chunk in chunks for copy in chunk.copies]


def _collect_masks(step: Mapping[Verdict, Chunk], requested: dict[Verdict, Future[Masks]], timeout_s: float) -> None:
    """Waits for the masks.

    A chunk whose masks are late is run again later, drafts and all, so timing changes no token.
    """
    if requested:
        wait(requested.values(), timeout_s)
    for verdict, masks in requested.items():
        if masks.done():
            verdict.masks = masks.result()
        elif not verdict.error:
            outcome = step[verdict].outcome
            outcome.late_masks, outcome.proposal = masks, verdict.drafts


def _assign_rows(step: Mapping[Verdict, Chunk], spans: Mapping[Verdict, Span]) -> list[Verdict]:
    """Returns the verdicts that were in the pass, each with its rows of logits."""
    row, ran = 0, []
    for verdict, chunk in step.items():
        chunk.outcome.sampled = chunk.samples and chunk.outcome.late_masks is None
        if verdict.error:
            continue
        verdict.rows = range(row, row := row + spans[verdict].logit_rows)
        if chunk.samples and len(chunk.answer.tokens) == chunk.answer.max_length:  # max_tokens is 0
            chunk.answer.finish_reason = FINISH_REASON_LENGTH
        elif chunk.outcome.sampled:
            verdict.next_row = row - 1 - len(chunk.drafts)
        ran.append(verdict)
    return ran
