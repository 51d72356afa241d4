"""The CPU's kernels, checked on a model's own weights: an answer's bits must not depend on how it was computed."""

import asyncio
import random
from collections.abc import Sequence
from mmap import mmap
from pathlib import Path

from kvbaton.config import WorkerConfig
from kvbaton.setup_error import SetupError
from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules, Token, Update
from kvbaton_engine.backends.check import Check
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.worker.core import build
from kvbaton_engine.worker.plan import plan_worker

_PROMPT_TOKENS, _OUTPUT_TOKENS, _TOP = 40, 4, 5
_OTHERS = (1, 7, 18)  # the lengths of the prompts that share its batch
_SMALL_CHUNK = 7
_REFERENCE_TOKENS = 6  # few, because the portable kernels are slow


async def check_kernels(folder: Path, config: WorkerConfig) -> list[Check]:
    """Runs the checks on the unsplit model, in this process.

    Of `config`, only the formats of weights and KV are used.
    """
    backend = NativeBackend()
    engine = _Engine(folder, config, backend)
    prompt = engine.prompt(_PROMPT_TOKENS)
    (alone,) = await engine.answer([prompt])
    batched, *_ = await engine.answer([prompt, *map(engine.prompt, _OTHERS)])
    (prefilled,) = await engine.answer([[*prompt, *(token.id for token in alone[len(prompt) :])]], output_tokens=0)
    (chunked,) = await _Engine(folder, config, backend, _SMALL_CHUNK).answer([prompt])
    portable = _Engine(folder, config, NativeBackend(isa="portable"))
    (reference,) = await portable.answer([prompt[:_REFERENCE_TOKENS]], output_tokens=0)
    return [
        _compare("alone and in a batch", alone, batched),
        _compare("decoded and prefilled", alone, prefilled),
        _compare(f"whole and in chunks of {_SMALL_CHUNK}", alone, chunked),
        _compare(f"{backend.isa} and portable kernels", alone[:_REFERENCE_TOKENS], reference),
    ]


def _compare(name: str, expected: Sequence[Token], got: Sequence[Token]) -> Check:
    differing = [position for position, (a, b) in enumerate(zip(expected, got, strict=True)) if a != b]
    if differing:
        return Check(name, False, f"logprobs differ from position {differing[0]} on")
    return Check(name, True, f"the same bits at {len(expected)} positions")


class _Engine:
    """An engine with no server around it, no drafter and no prefix cache."""

    def __init__(self, folder: Path, config: WorkerConfig, backend: NativeBackend, step_tokens: int = 128) -> None:
        cache = {"dtype": config.kv_cache_config.dtype, "enable_block_reuse": False}
        limits = {"max_seq_len": 128, "max_batch_size": 1 + len(_OTHERS), "max_num_tokens": step_tokens}
        keys = limits | {"quantization": config.quantization, "kv_cache_config": cache}
        plan = plan_worker(folder, WorkerConfig.model_validate(keys))
        pool = backend.kv_pool(plan.layout, mmap(-1, pool_bytes(plan.layout)))
        self._core = build(plan, backend, pool, lambda _: None)

    def prompt(self, length: int) -> list[int]:
        return random.Random(length).choices(range(len(self._core.vocabulary)), k=length)

    async def answer(self, prompts: Sequence[list[int]], output_tokens: int = _OUTPUT_TOKENS) -> list[list[Token]]:
        """For each prompt, all of its tokens and then those of its answer, with their logprobs."""
        scored: dict[str, list[Token]] = {str(number): [] for number in range(len(prompts))}
        sampling, stop = Sampling(top_p=1, repetition_penalty=1), StopRules(max_tokens=output_tokens)
        for name, prompt in zip(scored, prompts, strict=True):
            job = Job(id=name, prompt=prompt, sampling=sampling, stop=stop, top_logprobs=_TOP)
            job.score_prompt, job.prompt_top_logprobs = True, _TOP
            self._core.engine.add([Answer(PreparedJob(job, self._core.vocabulary), Choice())])

        unfinished = set(scored)

        def hear(updates: list[Update]) -> None:
            for update in updates:
                if update.HasField("failure"):
                    raise SetupError(f"the model cannot answer: {update.failure.message}")
                for token in update.prompt:
                    token.ClearField("rank")  # a decoded token has none, and the two are compared
                scored[update.job_id] += [*update.prompt, *update.tokens]
                if update.finish_reason:
                    unfinished.remove(update.job_id)

        def stop_when_done(_: object) -> None:
            if not unfinished:
                stepping.cancel()

        stepping = asyncio.create_task(self._core.engine.run(hear, stop_when_done))
        await asyncio.wait([stepping])
        if not stepping.cancelled():
            stepping.result()  # raises the engine's fault
        return list(scored.values())
