import gc
import logging

import pytest


@pytest.fixture(autouse=True)
def rare_garbage_collection():
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)  # a world is all cycles, and most of the time would go on looking for them
    yield
    gc.set_threshold(*thresholds)


@pytest.fixture(autouse=True)
def no_bug_is_logged(caplog):
    caplog.set_level(logging.ERROR)
    yield
    assert [record for record in caplog.get_records("call") if "repeats are refused" not in record.msg] == []
