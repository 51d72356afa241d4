"""What a run has done so far. It is kept beside the head, so that the same command carries on from there."""

import json
import logging
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from kvbaton.setup_error import SetupError

log = logging.getLogger(__name__)


@dataclass
class TrainingProgress:
    model: str  # a digest of the weights
    prompts: str  # a digest of the prompts
    conversations: int = 0  # how many have been started
    answering_s: float = 0.0
    training_s: float = 0.0

    def resume(self, path: Path) -> "TrainingProgress":
        """The progress saved at `path`, which must be for the same model and prompts. Without a file, returns self."""
        if not path.is_file():
            return self
        earlier = TrainingProgress(**json.loads(path.read_bytes()))
        for name in ("model", "prompts"):
            if getattr(earlier, name) != getattr(self, name):
                raise SetupError(f"{path.parent} holds a run that differs in its {name}; choose another --out")
        return earlier

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(path)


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
