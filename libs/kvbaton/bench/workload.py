"""What is asked, and when. One seed gives the same lengths in the same order, at every load and on every server."""

import random
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvbaton.setup_error import SetupError
from kvbaton.text.prompt_file import Prompt, read_prompts

Messages = tuple[tuple[str, str], ...]  # (role, content)

# Common enough to be one token each in any tokenizer for English, so that lengths need no tokenizer.
_WORDS = """
    air and area bad bed big black blue boat body book box boy bring build call car care city class close cold come
    cut dark day deep door down early earth east end eye face fall far fast field find fire fish food foot for free
    friend from game girl give good great green ground hand hard head heart help high hold home horse hot hour house
    keep king land large late leave left life light line long low make man map mind money moon move name near new
    night north old open over page paper part place plan play point rain read red river road rock room run school
    sea ship short side sky small snow song sound south star stone story sun table talk the time town tree under
    walk wall warm water way west white wind with wood word work world year young
""".split()  # noqa: SIM905 (a list would take a line for each)
_LONGEST = 10_000_000  # tokens


@dataclass(frozen=True)
class Lengths:
    """In tokens, drawn evenly from `low` to `high`, both included."""

    low: int
    high: int

    @staticmethod
    def parse(option: str, text: str) -> "Lengths":
        if match := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text):
            low, high = int(match[1]), int(match[2] or match[1])
            if 1 <= low <= high <= _LONGEST:
                return Lengths(low, high)
        raise SetupError(f"{option} should be a length such as 128 or a range such as 32-256, not {text!r}")

    def draw(self, rng: random.Random) -> int:
        return rng.randint(self.low, self.high)

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


Source = Lengths | Sequence[Prompt]


def read_source(path: Path) -> Source:
    if not (prompts := read_prompts(path)):
        raise SetupError(f"{path} has no prompts")
    return prompts


@dataclass(frozen=True)
class Question:
    messages: Messages
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    prompts: Source
    long_prompts: Source
    long_share: float
    output: Lengths
    requests: int  # at each load
    seed: int
    allow_cache: bool

    def questions(self) -> list[Question]:
        """The requests for one load. Unless `allow_cache` is set, each prompt has a new prefix that no cache holds."""
        rng = random.Random(self.seed)
        longs = round(self.requests * self.long_share)
        sources = [self._draw(self.long_prompts, rng)] * longs
        sources += [self._draw(self.prompts, rng)] * (self.requests - longs)
        rng.shuffle(sources)
        return [Question(next(source), self.output.draw(rng)) for source in sources]

    def send_times(self, rate: float) -> list[float]:
        """Poisson arrival times, in seconds from the start.

        Given their count, Poisson arrivals are uniformly distributed. Drawing them so gives every run the stated rate.
        """
        rng = random.Random(f"times {self.seed}")
        return [0.0, *sorted(rng.random() * self.requests / rate for _ in range(self.requests - 1))]

    def _draw(self, source: Source, rng: random.Random) -> Iterator[Messages]:
        if isinstance(source, Lengths):
            words = random.Random(rng.random())
            if not self.allow_cache:
                words.seed()
            while True:
                yield (("user", " ".join(words.choices(_WORDS, k=source.draw(rng)))),)
        while True:
            for prompt in rng.sample(source, len(source)):
                (role, content), *rest = prompt.messages
                tag = "" if self.allow_cache else f"[{secrets.randbelow(10**8):08}] "
                yield ((role, tag + content), *rest)
