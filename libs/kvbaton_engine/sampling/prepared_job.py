"""What a job's choices share, so that a choice costs the same whatever the length of its prompt."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import overload

import numpy as np

from kvbaton.text.detokenizer import TextRules
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import Job
from kvbaton_engine.grammar.hosting import Guide


class PreparedJob:
    def __init__(self, job: Job, vocabulary: Vocabulary, guide: Guide | None = None) -> None:
        self.job = job
        self.guide = guide
        self.prompt = array("i", job.prompt[:])
        self.eos_ids = vocabulary.eos_ids
        self.stop_ids = tuple(job.stop.token_ids)
        self.text_rules = TextRules(vocabulary, job.stop) if job.stop.strings else None
        sampling = job.sampling
        penalised = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        self.distinct_tokens = np.unique(np.frombuffer(self.prompt, np.int32)) if penalised else None


class Tokens(Sequence[int]):
    """The shared prompt and then one choice's output, read as one sequence. A slice is a list."""

    __slots__ = ("output", "prompt")

    def __init__(self, prompt: "array[int]") -> None:
        self.prompt = prompt
        self.output: list[int] = []

    def __len__(self) -> int:
        return len(self.prompt) + len(self.output)

    def __iter__(self) -> Iterator[int]:
        return chain(self.prompt, self.output)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        split = len(self.prompt)
        places = range(split + len(self.output))[index]
        if isinstance(places, int):
            return self.prompt[places] if places < split else self.output[places - split]
        assert places.step == 1
        start, stop = places.start, max(places.start, places.stop)
        if start >= split:
            return self.output[start - split : stop - split]
        return self.prompt[start:stop].tolist() + self.output[: max(0, stop - split)]
