"""Tells a job that crashes workers from the jobs that only shared a batch with it.

When a worker is lost, any of its jobs may be the cause. They all resume together, and each that then runs for a few
steps is cleared. A job that loses its worker `max_retries` times without being cleared is a suspect. Suspects are split
into groups, and the groups run one after another, beside ordinary traffic. Each such run is a trial. Suspects that lose
their worker during a trial are split again. A group of one runs alone on a reserved gen, and a job is blamed only if
that gen is lost.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from kvbaton.config import ClusterConfig
from kvbaton_router.workers.link import Link

# The step that crashed a worker is at most a few past the last token that the router received.
FIRST_STEPS_TO_CLEAR = 8
# Each time that a job is cleared, the next clearing takes this many times more steps, in case it crashes workers late.
STEPS_GROWTH = 4


@dataclass(eq=False)
class Suspicion:
    """The evidence that one job crashes workers, and the job's place in the trials."""

    lost_on: list[Link] = field(default_factory=list)  # the workers that it has lost since it was last cleared
    rank: tuple[float, int] = (0, 0)  # the lower, the more suspect
    waiting: bool = False  # it is waiting for its group's trial to begin
    trial: int | None = None  # the number of the trial that it is in
    alone: bool = False  # it may run only on a gen that is reserved for it
    tried: bool = False  # it has been on trial at some time
    times_cleared: int = 0

    @property
    def steps_to_clear(self) -> int:
        steps: int = FIRST_STEPS_TO_CLEAR * STEPS_GROWTH**self.times_cleared
        return steps


class Trials:
    """Schedules the trials of one router's suspects. `on_change` is called when a trial begins or ends."""

    def __init__(self, config: ClusterConfig, on_change: Callable[[], None]) -> None:
        self._max_retries = config.max_retries
        # A suspect may sit in a worker's queue, or its client may stop reading, so the next trial waits only this long.
        # That is enough to notice a hang. Trials that overlap may cost more splits, but cannot convict the wrong job.
        self._patience_s = 2 * config.freeze_timeout_ms / 1000
        self._on_change = on_change
        self._numbers = count()
        self._unsplit: dict[int | None, list[Suspicion]] = {}  # by the trial that they were lost in, if any
        self._groups: deque[list[Suspicion]] = deque()
        self._on_trial: set[Suspicion] = set()  # those of the latest trial that are neither cleared nor lost yet
        self._timer: asyncio.TimerHandle | None = None

    def note_loss(self, suspicion: Suspicion, link: Link, steps: float) -> None:
        """Records that the job lost the worker `link`, after `steps` decode steps on gen.

        A job that was streaming is less suspect than one that had just begun. Of those that had not begun, the oldest
        was next in line. A worker's jobs are reported in the order in which they were sent to it.
        """
        if not suspicion.lost_on:
            suspicion.rank = steps, next(self._numbers)
        suspicion.lost_on.append(link)
        if len(suspicion.lost_on) >= self._max_retries and not suspicion.alone:
            self._unsplit.setdefault(suspicion.trial, []).append(suspicion)
            self.dismiss(suspicion)
            suspicion.waiting = True

    def clear(self, suspicion: Suspicion) -> None:
        suspicion.lost_on.clear()
        suspicion.times_cleared += 1
        self.dismiss(suspicion)

    def dismiss(self, suspicion: Suspicion) -> None:
        """Takes a job out of its group."""
        suspicion.waiting, suspicion.trial, suspicion.alone = False, None, False
        if suspicion in self._on_trial:
            self._on_trial.remove(suspicion)
            if not self._on_trial:
                self._end_trial()

    def may_run(self, suspicion: Suspicion) -> bool:
        """Returns whether the job may run now, and begins the next trial if one is due.

        Call this only while a gen is ready. Otherwise the trial's time would run out with nothing running.
        """
        if suspicion.waiting and not self._on_trial:
            self._begin_trial(self._next_group())
        return not suspicion.waiting

    def _next_group(self) -> list[Suspicion]:
        """Picks the next group. Suspects that lost a worker on trial come first, and new suspects come last."""
        for trial in [trial for trial in self._unsplit if trial is not None]:
            self._groups.extendleft(reversed(_split(self._unsplit.pop(trial))))
        while True:
            if not self._groups:
                self._groups.extend(_split(self._unsplit.pop(None)))
            if group := _still_waiting(self._groups.popleft()):
                return group

    def _begin_trial(self, group: list[Suspicion]) -> None:
        number = next(self._numbers)
        for suspicion in group:
            suspicion.waiting, suspicion.trial, suspicion.alone, suspicion.tried = False, number, len(group) == 1, True
        self._on_trial = set(group)
        self._timer = asyncio.get_running_loop().call_later(self._patience_s, self._end_trial)
        self._on_change()

    def _end_trial(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._on_trial.clear()
        self._on_change()


def _split(suspects: list[Suspicion]) -> list[list[Suspicion]]:
    """Splits the suspects into groups of 1, 2, 4 and so on, the most suspect first.

    No group has more than half of them, rounded up, so this is a bisection that tries the likeliest job first.
    """
    ranked = sorted(_still_waiting(suspects), key=lambda suspicion: suspicion.rank)
    return [ranked[2**power - 1 : 2 ** (power + 1) - 1] for power in range(len(ranked).bit_length())]


def _still_waiting(suspects: Iterable[Suspicion]) -> list[Suspicion]:
    """Leaves out the jobs whose requests have ended."""
    return [suspicion for suspicion in suspects if suspicion.waiting]
