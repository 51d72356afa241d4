"""The real scheduler, block manager, runner and drafters, around a toy model, stepped by hand."""

from collections import defaultdict, deque
from concurrent.futures import Future

import numpy as np

from kvbaton.v1.worker_pb2 import Counters
from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.groups import DRAFT, TARGET
from kvbaton_engine.kv_cache.kinds import Paged
from kvbaton_engine.runner import Runner
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.limits import Limits
from kvbaton_engine.scheduling.scheduler import Scheduler
from kvbaton_engine.scheduling.step_costs import StepCosts
from kvbaton_engine.speculative.draft_target import DraftTarget
from kvbaton_engine.speculative.ngram import NGram
from kvbaton_engine.speculative.speculation import Speculation
from kvbaton_engine.speculative.suffix_automaton import SuffixDrafter
from support.toy import DENSE, VOCABULARY, ToyModel, toy_answer, toy_groups, toy_pool


class SlowGuide:
    """A grammar that allows everything, and whose masks come only when the test says."""

    first_mask = np.array([-1], np.int32)

    def __init__(self):
        self.heard = defaultdict(list)  # the tokens that each choice has committed
        self.owed = []

    def request(self, request):
        self.heard[request.choice] += request.committed
        self.owed.append((masks := Future(), 1 + len(request.drafts)))
        return masks

    def reply(self):
        """Returns whether any were owed."""
        owed, self.owed = self.owed, []
        for masks, count in owed:
            masks.set_result([self.first_mask] * count)
        return bool(owed)


class Rig:
    """Each group has `blocks`, or what one sequence of that many needs, if that is less, and then `spare` more."""

    def __init__(
        self,
        blocks=32,
        size=4,
        drafter=None,
        max_batch_size=8,
        max_num_tokens=64,
        depth=1,
        windows=DENSE,
        spare=0,
        lookahead=0,
        **limits,
    ):
        draft_slots = 3 * (drafter == "model")
        limits = Limits(
            max_batch_size,
            max_num_tokens,
            blocks * size,
            draft_slots=draft_slots,
            max_drafts=3 * bool(drafter),
            **limits,
        )
        groups, demand = toy_groups(windows, draft=drafter == "model"), limits.demand(size)
        sizes = [group.kind.peak(demand, limits.max_seq_len) + spare for group in groups]
        self.blocks = BlockManager(groups, sizes, demand, lookahead)
        self.kv = kv = toy_pool(self.blocks)[0]
        draft_model = ToyModel(kv.regions_of(DRAFT), windows, errs=True)
        drafters = {"ngram": NGram(2), "model": DraftTarget(draft_model, 80, 999, False)}
        drafters["sa"] = SuffixDrafter()
        self.speculation = drafter and Speculation(drafters[drafter], 3, limits.max_seq_len, len(VOCABULARY))
        self.counters = Counters()
        self.scheduler = Scheduler(self.blocks, limits, self.counters)
        self.told, self.pipelined = deque(), limits.stages > 1
        tell = self._tell if self.pipelined else None
        model = ToyModel(kv.regions_of(TARGET), windows)
        self.runner = Runner(model, kv, self.speculation, self.counters, StepCosts(100), tell)
        self.updates = defaultdict(list)
        self.guides = []
        self.tops_up, self.time_limit = False, None
        self.depth, self.steps, self.ran = depth, deque(), 0

    def add(self, job, n=1, guide=None):
        self.guides += [guide] if guide else []
        answers = [toy_answer(job, index, guide) for index in range(n)]
        self.scheduler.add(answers)
        return answers

    def plan(self):
        if self.tops_up and self.ran < len(self.steps):
            self.scheduler.top_up(self.steps[-1], self.time_limit)
        while len(self.steps) < self.depth and (chunks := self.scheduler.schedule(self.time_limit)):
            self.steps.append(chunks)
            self.runner.announce(chunks)

    def _tell(self, copies, spans):
        size, kinds = self.blocks.tokens_per_block, [group.kind for group in self.blocks.groups]
        in_use = [
            blocks[kind.first_needed(span.start) // size : -(-(span.start + len(span.tokens)) // size)]
            if isinstance(kind, Paged)
            else blocks
            for span in spans
            for blocks, kind in zip(span.blocks, kinds, strict=False)
        ]
        self.told.append((copies, [(span.tokens, span.start, span.logit_rows) for span in spans], in_use))

    def run_ahead(self):
        """As a compute thread does that is quicker than the event loop."""
        while self.ran < len(self.steps):
            self._run_next()

    def _run_next(self):
        live = list(filter(None, map(Chunk.resolve, self.steps[self.ran])))
        self.ran += 1
        if self.pipelined:  # the earlier stages ran the step as it was when it was planned
            self.runner.announce(live)
            assert self.told.popleft() == self.told.pop()
        self.runner.run(live)
        if self.speculation:
            self.speculation.draft(live)

    def step(self):
        self.plan()
        if not self.steps:
            return []
        if not self.ran:
            self._run_next()
        chunks, self.ran = self.steps.popleft(), self.ran - 1
        for chunk in self.scheduler.retire(chunks):
            if chunk.outcome.update:
                self.updates[chunk.answer].append(chunk.outcome.update)
        return chunks

    def drain(self):
        while self.step() or sum(guide.reply() for guide in self.guides):
            pass
        assert (self.scheduler.waiting, self.scheduler.running) == (0, 0)
        assert all(each.available == each.size and not each.in_use for each in self.blocks.allocators)

    def output(self, answer):
        return [token.id for update in self.updates[answer] for token in update.tokens]
