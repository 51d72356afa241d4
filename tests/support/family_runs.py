"""Runs a model of any family: as one pass, as a worker in this process, and as a cluster."""

import os
import signal

import numpy as np

from kvbaton.model.architecture import StateGroup
from kvbaton.model.sharding import WHOLE, shards
from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.sampling.proposal import Proposal
from support.answers import ask, assert_handed_off, ids
from support.cluster import Cluster
from support.drafts import ngram
from support.families import write_example
from support.native import backend, stale_region
from support.stepped import load_core
from support.thread_links import on_threads
from support.traps import Traps


def load_model(folder, arch, tokens_per_block=32, blocks=3, threads=1, links=None, fp8_kv=False):
    """On the native backend, with so many blocks in each cache group."""
    groups = (links.shard if links else WHOLE).cache_groups(arch)
    kv = [stale_region(group, blocks, tokens_per_block, fp8_kv) for group in groups]
    return backend(threads=threads).load(folder, arch, kv, blocks * tokens_per_block, lambda _: None, links=links)


def span_of(arch, tokens, start, logit_rows, blocks=range(3), states=None):
    """`states` has the blocks of a recurrent state before and after it. The default suits a sequence of two spans."""
    before, after = states or ((0, 1) if start else (-1, 0))
    states = [before, *[-1] * (len(tokens) - 1), after]
    tables = [states if isinstance(group, StateGroup) else blocks for group in arch.cache_groups]
    return Span(tokens, start, tables, logit_rows)


def in_one_pass(folder, tokens, arch=None, **options):
    """The logits of every token."""
    arch = arch or load_architecture(folder)
    return load_model(folder, arch, **options).forward([span_of(arch, tokens, 0, len(tokens))]).values.copy()


def on_ranks(folder, arch, split, tokens, cut, logit_rows):
    """The last tokens' logits, from two passes that meet at `cut`."""

    def rank(links):
        model = load_model(folder, arch, links=links)
        model.run([span_of(arch, tokens[:cut], 0, 0)])
        model.run([span_of(arch, tokens[cut:], cut, logit_rows)])
        return model

    return on_threads(rank, shards(arch, *split))[0].result("logits")


class NearlyRight:
    """A drafter for any family. It knows the answers, by job, and gets every fifth position wrong."""

    def __init__(self, answers):
        self._answers = answers

    def propose(self, asks, active):
        return [Proposal(self._drafts(ask.answer)[: ask.width]) for ask in asks]

    def _drafts(self, answer):
        sequence = [*answer.job.prompt, *(token.id for token in self._answers[answer.job.id])]
        return tuple(token if i % 5 else token ^ 1 for i, token in enumerate(sequence))[len(answer.tokens) :]


def job(prompt, seed, max_tokens=24, copy=""):
    """Greedy for an even seed. `copy` tells apart the ids of jobs that are otherwise the same."""
    sampling = Sampling(seed=seed, temperature=seed % 2, top_p=1, repetition_penalty=1)
    return Job(
        id=f"{seed}{copy}", prompt=prompt, sampling=sampling, stop=StopRules(max_tokens=max_tokens), top_logprobs=2
    )


def run_jobs(folder, batches, committed=(), drafter=None, **keys):
    """Each job's scored tokens from one worker in this process, and its counters. A batch ends before the next begins.

    `committed` has, for each job, the tokens from which it resumes. `drafter` replaces the configured one.
    """
    keys["kv_cache_config"] = {"max_tokens": 512} | keys.get("kv_cache_config", {})
    core, committed, said = load_core(folder, **keys), iter(committed), {}
    scheduler, runner = core.engine.scheduler, core.engine._runner
    if drafter:
        runner.speculation.drafter = drafter
    for batch in batches:
        for each in batch:
            said[each.id] = []
            scheduler.add([Answer(PreparedJob(each, core.vocabulary), Choice(output=next(committed, [])))])
        for chunks in iter(scheduler.schedule, []):
            runner.run(chunks)
            if runner.speculation:
                runner.draft(chunks)
            for update in filter(None, (chunk.outcome.update for chunk in chunks)):
                assert not update.HasField("failure"), update
                said[update.job_id] += update.tokens
            scheduler.retire(chunks)
    return list(said.values()), core.counters


def assert_a_cluster_changes_no_answer(folder, name, style):
    """Through a handoff between unlike pools, a warm cache, a drafter, and the death of gen in mid-stream."""
    model, traps = write_example(folder / "model", name), Traps(folder)
    prompts = [ids(60, "first"), ids(60, "first") + ids(7, "more"), ids(30, "interrupted")]
    answers, _ = run_jobs(model, [[job(prompt, seed=2 * i + 1) for i, prompt in enumerate(prompts)]])
    fields = [{"max_tokens": 24, "temperature": 1, "seed": 2 * i + 1, "ignore_eos": True} for i in range(len(prompts))]
    config = {
        "schedule_style": style,
        "context_servers": {"max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": 8}},
        "generation_servers": ngram(),
    }
    with Cluster(model, config, traps.env) as cluster:
        replies = [ask(cluster, prompts[i], **fields[i]) for i in range(2)]
        assert replies[1].cached > 50
        assert_handed_off(cluster)
        pid, finish = traps.catch_stream(cluster, prompts[2], **fields[2])
        os.kill(pid, signal.SIGKILL)
        traps.release()
        replies.append(finish())
    for reply, tokens in zip(replies, answers, strict=True):
        assert np.float32(reply.choices[0].logprobs).tolist() == [token.logprob for token in tokens]
