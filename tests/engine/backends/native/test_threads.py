import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.backends.native.host import usable_cores
from support.native import assert_same_bits, backend, compile_function, draw, given_logits, noise


def chain(on):
    """A pass of many small ops, which gives the threads every chance to race."""

    def function(ops):
        x = ops.input("x", 200)
        for _ in range(40):
            x = ops.linear(x, {"a": 200}, residual=x)
        return {"out": x}

    model = compile_function(function, {"a.weight": noise("a", 200, 200, scale=0.02)}, on=on)
    x = noise("x", 3, 200)

    def run():
        model.run([Span([0] * 3, 0, [[0]], 0)], x=x)
        return model.result("out")

    return run


@pytest.fixture
def board():
    with tempfile.TemporaryFile() as file:
        file.truncate(4096)
        yield file.fileno()


def test_models_that_share_pools_and_too_few_cores_keep_their_bits(board):
    expected = chain(backend(threads=1))()
    shared = backend(threads=7)
    runs = [chain(on) for on in (shared, shared, *(backend(threads=5, cores_fd=board) for _ in range(2)))]
    with ThreadPoolExecutor(len(runs)) as executor:
        for results in executor.map(lambda run: [run() for _ in range(60)], runs):
            assert_same_bits(np.stack(results), np.stack([expected] * 60))


def test_an_idle_backend_uses_no_cpu():
    run = chain(backend(threads=4))
    run()
    time.sleep(0.3)  # other libraries' threads may still be spinning
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


def test_a_busy_worker_halves_the_others_share_until_its_mark_runs_out(board):
    cores = 2 * usable_cores()
    on = backend(threads=cores, cores_fd=board)
    logits = given_logits(np.zeros(8), on)

    def share_beside(until):
        # What a worker leaves in its slot, also if it is killed in the middle of a pass.
        os.pwrite(board, np.int64(until).tobytes(), 4088)
        logits.sample([draw()])
        return on.pool.share

    assert share_beside(2**62) == cores // 2
    assert share_beside(time.monotonic_ns() - 1) == cores


def test_a_worker_marks_one_slot_and_only_for_a_moment(board):
    run = chain(backend(cores_fd=board))
    start = time.monotonic_ns()
    for _ in range(5):
        run()
    (until,) = filter(None, np.frombuffer(os.pread(board, 4096, 0), np.int64))
    assert start < until < time.monotonic_ns() + 10_000_000


def test_a_board_that_is_too_small_is_refused(board):
    os.ftruncate(board, 10)
    with pytest.raises(ValueError, match="4096 bytes"):
        backend(cores_fd=board)


def test_the_environment_forces_threads_and_instruction_set(monkeypatch):
    monkeypatch.setenv("KVBATON_THREADS", "3")
    monkeypatch.setenv("KVBATON_ISA", "portable")
    forced = NativeBackend()
    assert (forced.threads, forced.isa) == (3, "portable")


@pytest.mark.parametrize(
    ("name", "value"), [("KVBATON_ISA", "amx"), ("KVBATON_THREADS", "0"), ("KVBATON_THREADS", "x")]
)
def test_a_bad_setting_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=f"{name}.*{value}"):
        NativeBackend()


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "400000 100000"}, 1),
        (
            "4:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_default_thread_count_honours_affinity_and_cgroups(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
