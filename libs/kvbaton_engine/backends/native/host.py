"""What the native backend needs to know of the operating system. Outside Linux, it falls back on simple defaults."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

HUGE_PAGE = 2 << 20


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a cgroup limits its CPU time."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([cores, *(math.ceil(limit) for limit in _cpu_limits(root))])


def _cpu_limits(root: Path) -> Iterator[float]:
    """The CPU quotas, in cores, of this process's cgroup and its ancestors, under cgroup v1 or v2."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            # No such file, or a quota of "max" or -1, means no limit here.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period
