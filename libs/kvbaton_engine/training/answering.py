"""Fills a corpus: the target answers prompts in large batches, and its states are kept as it goes."""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from kvbaton.config import SpeculativeConfig
from kvbaton.text.prompt_file import Prompt
from kvbaton.v1.common_pb2 import FINISH_REASON_STOP
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.speculative.base import Ask, Drafter
from kvbaton_engine.speculative.setup import DrafterPlan
from kvbaton_engine.training.corpus import Corpus
from kvbaton_engine.training.target import BATCH, Chat, Target

ANSWER_TOKENS = 192  # many short answers teach more than a few long ones
INVENTED_TOKENS = 96
CHEAP_PROMPT = 128  # tokens; a longer prompt is taken up less often, in proportion
TEMPERATURE = 0.7


class StateCache:
    """A drafter that only stores hidden states. They are indexed by KV slot, so a reused prefix has its states too."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._blocks: dict[Answer, list[int]] = {}  # of the last step's answers

    def load(self, backend: object, kv: KvPool, max_tokens: int) -> tuple[Drafter, str]:
        self._tokens_per_block = kv.tokens_per_block
        self._states = np.empty((kv.layout.regions[0].blocks * kv.tokens_per_block, self._width), np.uint16)  # bf16
        return self, ""

    def propose(self, asks: Sequence[Ask], active: bool) -> list[Proposal]:
        self._blocks = {ask.answer: list(ask.allocation.tables[0].blocks) for ask in asks}
        slots = np.concatenate([self._slots(ask.answer, ask.start, ask.end) for ask in asks])
        # Through numpy: torch would wake its threads, and they would spin beside the kernels'.
        bits = np.concatenate([ask.hidden for ask in asks]).view(np.uint32)
        self._states[slots] = (bits + 0x8000) >> 16
        return [Proposal()] * len(asks)

    def states(self, answer: Answer) -> torch.Tensor:
        """All of an answer's states. Call it after a step that gave the answer a token, and before the next step."""
        return torch.from_numpy(self._states[self._slots(answer, 0, len(answer.tokens) - 1)]).view(torch.bfloat16)

    def _slots(self, answer: Answer, start: int, end: int) -> NDArray[np.int64]:
        block, slot = np.divmod(np.arange(start, end), self._tokens_per_block)
        slots: NDArray[np.int64] = np.array(self._blocks[answer])[block] * self._tokens_per_block + slot
        return slots


def answer_prompts(
    folder: Path,
    chat: Chat,
    prompts: Sequence[Prompt],
    captured: tuple[int, ...],
    corpus: Corpus,
    begun: int,
    keep_going: Callable[[int], bool],
) -> None:
    """Adds the target's answers to the corpus until `keep_going` returns False.

    It is called after each step with the number of conversations begun. A resumed run passes that number as `begun`.
    """
    cache = StateCache(len(captured) * load_architecture(folder).hidden_size)
    speculative = SpeculativeConfig(decoding_type="NGram", adaptive=False)
    target = Target(folder, speculative, DrafterPlan(cache.load, captured=captured))
    opening = chat.user_opening()
    conversations = islice(enumerate(_conversations(prompts, chat, invent=bool(opening))), begun, None)

    async def converse() -> None:
        nonlocal begun
        for seed, (prompt, temperature) in conversations:
            begun = seed + 1
            if prompt is None:
                invented = await target.complete(opening, INVENTED_TOKENS, 1.0, seed)
                if invented.finish_reason != FINISH_REASON_STOP:
                    continue
                prompt = Prompt((("user", chat.text(invented)),))
            messages = list(prompt.messages)
            for follow_up in (*prompt.follow_ups, ""):
                if len(tokens := chat.encode(messages)) >= target.max_seq_len:
                    break
                answer = await target.complete(tokens, ANSWER_TOKENS, temperature, seed)
                messages += [("assistant", chat.text(answer)), ("user", follow_up)]

    def keep(chunks: list[Chunk]) -> bool:
        going = keep_going(begun)
        for chunk in chunks:
            answer = chunk.answer
            if chunk.samples and answer.output_length > 1 and (answer.finished or not going):
                corpus.add(list(answer.tokens), answer.prompt_length, cache.states(answer))
        return going or not corpus.samples

    target.run([converse() for _ in range(BATCH)], keep)


def _conversations(prompts: Sequence[Prompt], chat: Chat, invent: bool) -> Iterator[tuple[Prompt | None, float]]:
    """An endless series of conversations, each with its temperature. None: the model is to make up the prompt.

    Prompts are first answered greedily, and then again and again by sampling. A head soon learns a few topics by
    heart, so from the second round on the model also plays the user.
    """
    rng = random.Random(0)
    length = functools.cache(lambda prompt: len(chat.encode(prompt.messages)))
    answered = set()
    for epoch in count():
        for prompt in prompts:
            if rng.random() * length(prompt) < CHEAP_PROMPT:
                yield prompt, TEMPERATURE if prompt in answered else 0
                answered.add(prompt)
                if epoch and invent:
                    yield from [(None, 0), (None, TEMPERATURE)]
