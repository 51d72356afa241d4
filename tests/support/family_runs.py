"""Runs a model of any family: as one pass, as a worker in this process, and as a cluster."""

import os
import signal

import numpy as np

from kvbaton.model.sharding import WHOLE
from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from support.answers import ask, assert_handed_off, ids
from support.cluster import Cluster
from support.drafts import ngram
from support.families import write_example
from support.native import backend, stale_cache
from support.stepped import load_core
from support.traps import Traps


def load_model(folder, arch, tokens_per_block=32, blocks=3, threads=1, links=None):
    """On the native backend, with so many blocks in each cache group."""
    shard, tokens = links.shard if links else WHOLE, blocks * tokens_per_block
    layers = [len({*group.layers} & {*shard.layers(arch)}) for group in arch.cache_groups]
    kv = [stale_cache(tokens, tokens_per_block, n, len(shard.kv_heads(arch)), arch.head_dim) for n in layers]
    return backend(threads=threads).load(folder, arch, kv, tokens, lambda _: None, links=links)


def in_one_pass(folder, tokens, arch=None):
    """The logits of every token."""
    arch = arch or load_architecture(folder)
    spans = [Span(tokens, 0, [range(3)] * len(arch.cache_groups), len(tokens))]
    return load_model(folder, arch).forward(spans).values.copy()


def job(prompt, seed, max_tokens=24):
    """Greedy for an even seed."""
    sampling = Sampling(seed=seed, temperature=seed % 2, top_p=1, repetition_penalty=1)
    return Job(id=str(seed), prompt=prompt, sampling=sampling, stop=StopRules(max_tokens=max_tokens), top_logprobs=2)


def run_jobs(folder, batches, committed=(), **keys):
    """Each job's scored tokens from one worker in this process, and its counters. A batch ends before the next begins.

    `committed` has, for each job, the tokens from which it resumes.
    """
    keys["kv_cache_config"] = {"max_tokens": 512} | keys.get("kv_cache_config", {})
    core, committed, said = load_core(folder, **keys), iter(committed), {}
    scheduler, runner = core.engine.scheduler, core.engine._runner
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
