"""Runs the real engine on the CUDA backend, and notes where each step makes the host wait."""

import asyncio
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules
from kvbaton_engine.backends.cuda import CudaBackend
from kvbaton_engine.backends.cuda.graphs import GraphSizes
from kvbaton_engine.backends.cuda.model import CudaModel
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from support.answers import FOUR_LETTERS, ids
from support.cuda import DEVICE, ON_GPU
from support.drafts import mtp
from support.reads import Timeline, watching_the_host
from support.stepped import load_core


class Inline(Executor):
    """Runs each step as it is planned, and on the event loop's thread, so that one watch covers both."""

    def submit(self, call, *arguments):
        (future := Future()).set_result(call(*arguments))
        return future


def serve(model, jobs, guide=None, hands_off=False, **keys):
    """Gives each job's scored `tokens`, the worker's `counters`, and its `steps`, each with its chunks and stalls."""
    cache = {"max_tokens": 64, "tokens_per_block": 4, "dtype": "fp8"} | keys.pop("kv_cache_config", {})
    core = load_core(
        model,
        lambda config: CudaBackend(DEVICE, config, GraphSizes.of(config), "triton"),
        kv_cache_config=cache,
        **{"quantization": "fp8"} | keys,
    )
    engine, tokens, steps = core.engine, {job.id: [] for job in jobs}, []
    engine._thread, run, launch = Inline(), engine._runner.run, CudaModel.launch
    if hands_off:
        engine.hand_off_drafts()
    for job in jobs:
        job.stop.CopyFrom(StopRules(max_tokens=5))
        engine.add([Answer(PreparedJob(job, core.vocabulary, guide), Choice())])

    def begin_step(chunks):
        steps.append(SimpleNamespace(chunks=chunks, start=len(timeline), eager_passes=0))
        run(chunks)

    def note_pass(model, spans, **inputs):
        launch(model, spans, **inputs)
        steps[-1].eager_passes += bool(spans) and model.writes_kv and not model._batch.padded

    def send(updates):
        for update in updates:
            assert not update.HasField("failure"), update
            tokens[update.job_id] += update.tokens

    async def until_idle():
        stepping = asyncio.create_task(engine.run(send, lambda chunks: None))
        while (engine.scheduler.waiting or engine.scheduler.running or engine.stepping) and not stepping.done():
            await asyncio.sleep(0)
        assert stepping.cancel(), stepping.exception()

    watch = nullcontext(Timeline()) if ON_GPU else watching_the_host()
    with watch as timeline, mock.patch.object(CudaModel, "launch", note_pass):
        engine._runner.run = begin_step
        asyncio.run(until_idle())
    assert engine.scheduler.block_manager.in_use == 0
    for step, (start, end) in zip(steps, pairwise([*(step.start for step in steps), None]), strict=True):
        step.stalls = Timeline(timeline[start:end]).stalls
    return SimpleNamespace(tokens=tokens, counters=core.counters, steps=steps)


def assert_stalls(served, reads=lambda step: 1):
    """A step in the middle of a prompt has nothing to read, and only waits for its KV to be written."""
    for step in () if ON_GPU else served.steps:
        assert step.stalls == (["read"] * reads(step) if any(c.samples for c in step.chunks) else ["wait"])


ALONE = {
    "max_batch_size": 1,
    "cuda_graph_config": {"enabled": False},
    "kv_cache_config": {"enable_block_reuse": False, "tokens_per_block": 32},
}


def assert_mtp_changes_no_answer_and_a_step_reads_once(model):
    sampling = Sampling(seed=6, temperature=1, top_p=1, repetition_penalty=1, logit_bias=FOUR_LETTERS)
    jobs = [Job(id="0", prompt=ids(2, 0), sampling=sampling, top_logprobs=2)]
    served = serve(model, jobs, quantization=None, cuda_graph_config={"batch_sizes": [1]}, **mtp(2))
    assert served.tokens == serve(model, jobs, quantization=None, **ALONE).tokens
    assert 0 < served.counters.draft_tokens_accepted < served.counters.draft_tokens_proposed
    assert_stalls(served)
    assert not any(step.eager_passes for step in served.steps[1:])
