"""A worker with a drafter, stepped by hand, and some jobs for it."""

from collections import defaultdict

from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.sampling.proposal import Proposal
from support.answers import FOUR_LETTERS, ids
from support.stepped import load_core

BLOCK = 8


class Worker:
    """An engine stepped by hand, which notes each proposal under the sequence that it was made for."""

    def __init__(self, model, drafter, pool=1024, withhold=False, cache=None, **keys):
        cache = {"max_tokens": pool, "tokens_per_block": BLOCK} | (cache or {})
        self.core = load_core(model, kv_cache_config=cache, **drafter, **keys)
        self.runner = self.core.engine._runner
        self.withhold = withhold  # no draft is verified, so there is a proposal at every position
        self.drafts = {}
        self.said = defaultdict(list)  # scored tokens, by job and choice

    def run(self, jobs, choices=1, before_drafting=lambda step: None, committed=()):
        scheduler, answers, self.drafts = self.core.engine.scheduler, [], {}
        for job in jobs:
            prepared = PreparedJob(job, self.core.vocabulary)
            answers += [Answer(prepared, Choice(index=index, output=committed)) for index in range(choices)]
            scheduler.add(answers[-choices:])
        for step, chunks in enumerate(iter(scheduler.schedule, [])):
            self.runner.run(chunks)
            before_drafting(step)
            if self.runner.speculation:
                self.runner.speculation.draft(chunks)
            for chunk in chunks:
                if update := chunk.outcome.update:
                    self.said[update.job_id, update.choice] += update.tokens
                if chunk.outcome.proposal:
                    self.drafts[chunk.answer.job.id, chunk.answer.index, len(chunk.answer.tokens)] = (
                        chunk.outcome.proposal
                    )
                if self.withhold:
                    chunk.outcome.proposal = Proposal()
            scheduler.retire(chunks)
        assert scheduler.block_manager.in_use == 0
        assert all(answer.finished for answer in answers)
        return answers

    def tokens(self):
        return {place: proposal.tokens for place, proposal in self.drafts.items()}


def job(name, prompt, max_tokens=30, **sampling):
    sampling = Sampling(**{"top_p": 1, "repetition_penalty": 1, "seed": len(prompt)} | sampling)
    return Job(id=str(name), prompt=prompt, sampling=sampling, stop=StopRules(max_tokens=max_tokens), top_logprobs=2)


JOBS = [
    job(i, ids(16, "shared")[: 4 * i] + ids(length, i), temperature=i % 2, logit_bias=FOUR_LETTERS if i < 4 else {})
    for i, length in enumerate([1, 7, 8, 37, 17, 24])
]


def outcome(answers):
    return [(answer.tokens[:], answer.drafts_proposed, answer.drafts_accepted) for answer in answers]
