"""A pytest plugin that shares the suite out among pytest-xdist's workers, so that they end together."""

import gc
import os
from collections import Counter
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# The longest units, in the order in which to start them. A file that is named here is a unit of its own.
LONGEST = (
    "failures",
    "failures/test_failover.py",
    "engine/ranks/test_split_clusters.py",
    "engine/speculative",
    "engine/speculative/eagle3",
    "engine/speculative/block",
    "engine/training",
    "simulation/test_any_schedule.py",
    "simulation/test_self_tuning.py",
    "regressions/test_missing_drafts_do_not_bias_sampling.py",
    "engine/models/test_families.py",
    "regressions/test_a_near_tie_has_one_winner.py",
    "regressions/test_transferred_tokens_are_not_cached_tokens.py",
    "sidecar",
)
MOST_WORKERS = 6  # more would only wait for the longest unit


def unit(file):
    """What goes to one worker: a file, or its whole folder if that has fixtures of its own to share."""
    name, folder = file.relative_to(TESTS).as_posix(), file.parent
    alone = name in LONGEST or folder == TESTS or not (folder / "conftest.py").exists()
    return name if alone else folder.relative_to(TESTS).as_posix()


def pytest_xdist_auto_num_workers():
    """One more than the cores, since at any time some test is waiting for a time-out."""
    return min(os.cpu_count() + 1, MOST_WORKERS)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return (yield)
    units = {file: unit(file) for file in {item.path for item in items}}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(units[item.path]))
    yield
    # Units that need no model are the short ones, and are kept to fill the gaps at the end.
    with_models = {units[item.path] for item in items if {"tiny", "smol"} & set(item.fixturenames)}
    order = [*LONGEST, *sorted(with_models), *sorted(units.values())]
    items.sort(key=lambda item: order.index(units[item.path]))
    return None


def pytest_collection_finish():
    """A search for garbage through torch and transformers is a pause long enough for a test to miss its moment."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports at exit that it has leaked


def pytest_terminal_summary(terminalreporter, config):
    """Adds the slowest units to what --durations shows."""
    if not (shown := config.option.durations):
        return
    seconds = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport):
                seconds[unit(config.rootpath / report.fspath)] += report.duration
    terminalreporter.write_sep("=", "slowest units")
    for name, total in seconds.most_common(shown):
        terminalreporter.write_line(f"{total:4.0f}s {name}")
