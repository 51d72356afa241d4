"""The jobs that a fleet refuses for a while, because each has crashed a worker. dispatch/blame.py finds them."""

import asyncio
import hashlib
from collections import OrderedDict
from copy import copy
from dataclasses import dataclass

from kvbaton.v1.job_pb2 import Job

FIRST_BAN_S = 60
CULPRITS_REMEMBERED = 1024


@dataclass(frozen=True)
class Ban:
    seconds: int
    ends_at: float  # by the event loop's clock

    @property
    def seconds_left(self) -> float:
        return max(0, self.ends_at - asyncio.get_running_loop().time())


class Culprits:
    """The jobs that crashed a worker while running alone. Clients retry a failed request, which would crash more.

    A repeat is refused for a while, and twice as long after each further offence.
    """

    def __init__(self) -> None:
        self._bans: OrderedDict[bytes, Ban] = OrderedDict()  # the oldest first

    def find(self, job: Job) -> Ban | None:
        return self._bans.get(_digest(job)) if self._bans else None

    def ban(self, job: Job) -> Ban:
        earlier = self._bans.pop(digest := _digest(job), None)
        seconds = 2 * earlier.seconds if earlier else FIRST_BAN_S
        ban = self._bans[digest] = Ban(seconds, asyncio.get_running_loop().time() + seconds)
        if len(self._bans) > CULPRITS_REMEMBERED:
            self._bans.popitem(last=False)
        return ban

    def pardon(self, job: Job) -> None:
        self._bans.pop(_digest(job), None)


def _digest(job: Job) -> bytes:
    """A hash that is the same for repeats of one request. It covers the cache salt, and so the API key."""
    job = copy(job)
    job.ClearField("id")
    job.ClearField("score_prompt")  # which the router turns off once it has the scores
    job.sampling.ClearField("seed")
    return hashlib.sha256(job.SerializeToString(deterministic=True)).digest()
