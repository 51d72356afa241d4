"""The target model on our engine, in this process."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from mmap import mmap
from pathlib import Path
from typing import Any

from kvbaton.config import SpeculativeConfig, WorkerConfig
from kvbaton.config.schema import KvCacheConfig
from kvbaton.errors import InvalidRequest
from kvbaton.model.architecture import Architecture
from kvbaton.setup_error import SetupError
from kvbaton.text.chat_template import ChatTemplate
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import Choice, Job, Sampling, StopRules
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.speculative.setup import DrafterPlan
from kvbaton_engine.worker.core import build
from kvbaton_engine.worker.plan import plan_worker

Messages = Sequence[tuple[str, str]]  # (role, content)

BATCH = 128
MAX_SEQ_LEN = 2048


def longest_sequence(arch: Architecture) -> int:
    """The longest sequence to train on. States are kept by slot in the first cache group, so it must fit its window."""
    return min(MAX_SEQ_LEN, arch.max_positions, arch.cache_groups[0].window or MAX_SEQ_LEN)


class Chat:
    """Encodes conversations as the model reads them. A model with no chat template gets their plain text."""

    def __init__(self, folder: Path) -> None:
        self.vocabulary = Vocabulary.load(folder)
        self._template = ChatTemplate.load(folder)

    def encode(self, messages: Messages) -> list[int]:
        if not self._template.source:
            return self._tokens("\n\n".join(content for _, content in messages), add_special_tokens=True)
        return self._tokens(self._render(messages))

    def user_opening(self) -> list[int]:
        """A conversation up to the user's first word. Empty if there is no template."""
        mark = "\N{OBJECT REPLACEMENT CHARACTER}"
        return self._tokens(self._render([("user", mark)]).partition(mark)[0]) if self._template.source else []

    def text(self, answer: Answer) -> str:
        return str(self.vocabulary.tokenizer.decode(answer.tokens.output, skip_special_tokens=True))

    def _render(self, messages: Messages) -> str:
        try:
            listed = [{"role": role, "content": content} for role, content in messages]
            return self._template.render(listed, None, {"add_generation_prompt": True})
        except InvalidRequest as error:
            raise SetupError(error.message) from None

    def _tokens(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self.vocabulary.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


class _Stop(Exception):
    pass


class Target:
    """The target model. A given `drafter` takes the place of the one that `speculative` names."""

    def __init__(self, folder: Path, speculative: SpeculativeConfig, drafter: DrafterPlan | None = None) -> None:
        config = WorkerConfig(
            max_batch_size=BATCH,
            max_seq_len=longest_sequence(load_architecture(folder)),
            kv_cache_config=KvCacheConfig(
                max_tokens=BATCH * 512, free_gpu_memory_fraction=0.4, enable_partial_reuse=False
            ),
            speculative_config=speculative,
            disable_overlap_scheduler=True,  # `on_step` reads the answers and their states as its step left them
        )
        plan = plan_worker(folder, config)
        plan = replace(plan, drafter=drafter or plan.drafter)
        kv = KvPool(plan.layout, mmap(-1, pool_bytes(plan.layout)))
        self.core = build(plan, NativeBackend(), kv, lambda _: None)
        self.max_seq_len = plan.limits.max_seq_len
        self._pending: dict[Answer, asyncio.Event] = {}

    async def complete(self, prompt: list[int], max_tokens: int, temperature: float = 0, seed: int = 0) -> Answer:
        """Generates an answer to a prompt, which must be shorter than `max_seq_len`."""
        vocabulary = self.core.vocabulary
        job = Job(
            prompt=prompt,
            sampling=Sampling(seed=seed, temperature=temperature, top_p=1, repetition_penalty=1),
            stop=StopRules(max_tokens=min(max_tokens, self.max_seq_len - len(prompt)), token_ids=vocabulary.eos_ids),
        )
        answer = Answer(PreparedJob(job, vocabulary), Choice())
        self._pending[answer] = done = asyncio.Event()
        self.core.engine.add([answer])
        await done.wait()
        return answer

    def run(self, clients: Sequence[Coroutine[Any, Any, None]], on_step: Callable[[list[Chunk]], bool]) -> None:
        """Steps until every client has returned, or `on_step` returns False. It can be called once."""

        def after(chunks: list[Chunk]) -> None:
            for chunk in chunks:
                if chunk.outcome.update and chunk.outcome.failed:
                    raise SetupError(f"the model cannot answer: {chunk.outcome.update.failure.message}")
                if chunk.answer.finished:
                    self._pending.pop(chunk.answer).set()
            if not on_step(chunks):
                raise _Stop

        async def main() -> None:
            async def serve_clients() -> None:
                await asyncio.gather(*clients)

            tasks = map(asyncio.create_task, [serve_clients(), self.core.engine.run(lambda _: None, after)])
            done, _ = await asyncio.wait(list(tasks), return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

        with suppress(_Stop):
            asyncio.run(main())
