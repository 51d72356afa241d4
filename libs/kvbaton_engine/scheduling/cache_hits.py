"""Keeps a job's own work out of its `cached_tokens`."""

from collections import OrderedDict

from kvbaton.v1.job_pb2 import Job

JOBS_REMEMBERED = 16_384  # about 3 MB


class CacheHits:
    """How much of each recent job's prompt was cached before that job had put any KV in this worker's cache.

    A retry, or a choice whose handoff has failed, may find more than that. The excess is the job's own work.
    """

    def __init__(self) -> None:
        self._first: OrderedDict[str, int] = OrderedDict()  # by lineage, the oldest first

    def count(self, job: Job, found: int) -> int:
        """How many of the `found` tokens are hits. To be called before any of the job's KV is cached."""
        if not job.lineage:
            return found
        first = self._first.setdefault(job.lineage, found)
        if len(self._first) > JOBS_REMEMBERED:
            self._first.popitem(last=False)
        return min(first, found)
