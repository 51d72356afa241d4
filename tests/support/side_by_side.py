"""A pytest plugin that shares the suite out among pytest-xdist's workers, so that they end together."""

import os
from collections import Counter
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
# The longest units, in the order in which to start them.
LONGEST = ("failures", "api", "eagle", "speculation", "simulation/test_any_schedule.py")
MOST_WORKERS = 6  # more would only wait for the longest unit


def unit(file):
    """What goes to one worker: a file, or its whole folder if that has fixtures of its own to share."""
    together = file.parent != TESTS and (file.parent / "conftest.py").exists()
    return (file.parent if together else file).relative_to(TESTS).as_posix()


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
