"""Tells a job that crashes workers from the jobs that only shared a batch with it.

A lost worker proves nothing about any one of its jobs. So a job's last retry is a trial: it runs alone, on a gen that
is reserved for it. If it gets past the point where it was lost, it is cleared. If that gen is lost too, it is to blame.
"""

from kvbaton_router.workers.link import Link

# The step that crashed a worker is at most a few past the last token that the router received.
FIRST_TRIAL_STEPS = 8
# Each trial that a job has passed makes its next longer, in case it needs a while to do its harm.
TRIAL_GROWTH = 4


class Suspicion:
    """The workers that were lost while they ran one job, and the trials that it has passed."""

    def __init__(self, max_retries: int) -> None:
        self.lost_on: list[Link] = []  # since it was last cleared
        self.trial_due = False
        self.trials_passed = 0
        self._max_retries = max_retries

    @property
    def trial_steps(self) -> int:
        steps: int = FIRST_TRIAL_STEPS * TRIAL_GROWTH**self.trials_passed
        return steps

    def note_loss(self, link: Link) -> None:
        self.lost_on.append(link)
        self.trial_due = len(self.lost_on) >= self._max_retries

    def clear(self) -> None:
        self.lost_on, self.trial_due = [], False
        self.trials_passed += 1
