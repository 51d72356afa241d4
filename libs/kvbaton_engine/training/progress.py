"""What a run has done so far. It is kept beside the head, so that the same command carries on from there."""

import json
import logging
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kvbaton.setup_error import SetupError

log = logging.getLogger(__name__)


@dataclass
class TrainingProgress:
    model: str  # a digest of the weights
    prompts: str  # a digest of the prompts
    head_type: str = "eagle3"  # older folders name none
    answers_from: str | None = None  # the folder of the run whose answers this one began with
    conversations: int = 0  # how many have been started
    answering_s: float = 0.0
    training_s: float = 0.0

    def resume(self, path: Path) -> "TrainingProgress":
        """The progress saved at `path`, which must be that of the same command."""
        earlier = self._read_alike(path, "choose another --out")
        out = path.parents[1]
        if earlier.head_type != self.head_type:
            raise SetupError(
                f"{out} holds a run of --type {earlier.head_type}; give that type to resume it, "
                f"or another --out and --answers-from {out} to train {self.head_type} on its answers"
            )
        if self.answers_from not in (None, earlier.answers_from):
            raise SetupError(f"{out} holds a run that did not begin with that --answers-from; choose another --out")
        return earlier

    def with_answers_of(self, path: Path) -> "TrainingProgress":
        """This run, as if it had done the answering of the one saved at `path`."""
        if not path.is_file():
            raise SetupError(f"--answers-from is {path.parents[1]}, which holds no run of train-draft")
        other = self._read_alike(path, "--answers-from cannot use it")
        return replace(self, conversations=other.conversations, answering_s=other.answering_s)

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(path)

    def _read_alike(self, path: Path, advice: str) -> "TrainingProgress":
        other = TrainingProgress(**json.loads(path.read_bytes()))
        for name in ("model", "prompts"):
            if getattr(other, name) != getattr(self, name):
                raise SetupError(f"{path.parent} holds a run that differs in its {name}; {advice}")
        return other


class Phase:
    """A share of a run's time, of which earlier attempts may have spent some."""

    def __init__(self, name: str, budget: float, spent: float) -> None:
        self.name = name
        self.budget = budget
        self._began = time.monotonic() - spent
        self._due: dict[float, float] = {}

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    @property
    def share(self) -> float:
        return self.spent / self.budget

    def every(self, seconds: float) -> bool:
        """True once in every period of `seconds`."""
        if self.spent < self._due.setdefault(seconds, self.spent + seconds):
            return False
        self._due[seconds] = self.spent + seconds
        return True

    def report(self, summary: str) -> None:
        log.info("%s %s of %s: %s", self.name, _clock(self.spent), _clock(self.budget), summary)


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
