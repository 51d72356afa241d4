"""What is kept on disk is used only if it is what the checkpoint packs to, and takes bounded room."""

import gc
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.native.packing import Weight
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.stamps import Stamp
from support.native import assert_same_bits, backend, load_model, noise

WEIGHTS = "model.safetensors"
CHANGED = r"model\.safetensors changed while the model was being loaded"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVBATON_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def models(small, tmp_path):
    """Four checkpoints that differ only in their values."""
    folders = [Path(shutil.copytree(small("llama", sharded=False), tmp_path / name)) for name in "abcd"]
    for factor, folder in enumerate(folders, 1):
        save_file({name: factor * tensor for name, tensor in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)
    return folders


def answer(folder, **options):
    """The weights' part of the fingerprint, and some logits. Nothing stays mapped."""
    model, _ = load_model(folder, **options)
    return model.digest, model.forward([Span([5, 900, 17], 0, [[0]], 3)]).values.tobytes()


def zero_the_middle(path, _):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))


def flip_the_first_bit(path, _):
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])


DAMAGE = {
    "zeroed": zero_the_middle,
    "one bit": flip_the_first_bit,
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path, _: os.truncate(path, 0),
    "another model's": lambda path, other: shutil.copyfile(other, path),
}


@pytest.mark.parametrize("suffix", [".weights", ".contents"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt_with_one_log_line(models, cache, caplog, suffix, damage):
    answer(models[1])
    [other] = cache.glob(f"*{suffix}")
    expected = answer(models[0])
    [entry] = set(cache.glob(f"*{suffix}")) - {other}
    DAMAGE[damage](entry, other)

    with ThreadPoolExecutor(3) as workers:
        assert set(workers.map(lambda on: answer(models[0], on=on), [backend() for _ in range(3)])) == {expected}
    assert answer(models[0]) == expected
    [line] = caplog.messages
    assert line.startswith(f"rebuilding {entry}, because")


@contextmanager
def before_first(owner, method, action):
    """Runs `action` just before the method's first call."""
    original, pending = getattr(owner, method), [action]

    def intercepted(*arguments):
        while pending:
            pending.pop()()
        return original(*arguments)

    with mock.patch.object(owner, method, intercepted):
        yield
    assert not pending


def rename_over(source, target):
    shutil.copy2(source, target.with_suffix(".new")).replace(target)


def write_in_place(source, target):
    """It keeps the inode, the size and the time of modification."""
    before = target.stat()
    with target.open("r+b") as file:
        file.write(source.read_bytes())
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("moment", [(Checkpoint, "contents"), (Weight, "pack")], ids=["hashing", "packing"])
@pytest.mark.parametrize("change", [rename_over, write_in_place])
def test_a_checkpoint_that_changes_during_a_first_start_is_noticed(models, cache, tmp_path, moment, change):
    a, b = models[:2]
    expected, kept = answer(a), shutil.copy(a / WEIGHTS, tmp_path / "kept")
    shutil.rmtree(cache)

    with before_first(*moment, lambda: change(b / WEIGHTS, a / WEIGHTS)), pytest.raises(SetupError, match=CHANGED):
        load_model(a)
    change(kept, a / WEIGHTS)
    assert answer(a) == expected


def test_a_change_is_noticed_even_where_the_file_system_shows_none(models):
    a, b = models[:2]
    with mock.patch.object(Stamp, "of", return_value=Stamp.of(a / WEIGHTS)):
        change = before_first(Weight, "pack", lambda: write_in_place(b / WEIGHTS, a / WEIGHTS))
        with change, pytest.raises(SetupError, match=CHANGED):
            load_model(a)
        afterwards = answer(a)
    assert afterwards == answer(b)


def test_a_ranks_rows_are_verified_without_reading_the_rest(tmp_path):
    values = noise("rows", 3000, 1000)
    save_file({"w": torch.from_numpy(values)}, tmp_path / WEIGHTS)
    checkpoint = Checkpoint(tmp_path)
    checkpoint.expect(checkpoint.contents(lambda _: None))
    tensor = checkpoint.tensors["w"]
    with mock.patch.object(Stamp, "of", return_value=tensor.file):
        zero_the_middle(tensor.path, None)
        for rows in (range(1000), range(2100, 2101), range(2500, 3000)):
            assert_same_bits(checkpoint.read("w", rows).view(np.float32), values[rows.start : rows.stop].ravel())
        with pytest.raises(SetupError, match=CHANGED):
            checkpoint.read("w", range(1450, 1550))


def packing_of(folder, cache):
    """Serves a model for a moment, and returns the file that it mapped."""
    gc.collect()
    answer(folder)
    return max(cache.glob("*.weights"), key=lambda path: path.stat().st_mtime_ns)


def test_the_least_recently_used_packing_that_nobody_maps_is_dropped(models, cache, monkeypatch):
    a = packing_of(models[0], cache)
    monkeypatch.setenv("KVBATON_CACHE_GB", str(2.5 * a.stat().st_size / 1e9))
    packing_of(models[1], cache)
    assert packing_of(models[0], cache) == a
    c = packing_of(models[2], cache)
    assert set(cache.glob("*.weights")) == {a, c}

    live, _ = load_model(models[0])
    assert packing_of(models[2], cache) == c
    d = packing_of(models[3], cache)
    assert set(cache.glob("*.weights")) == {a, d}

    del live
    monkeypatch.setenv("KVBATON_CACHE_GB", "0")  # what is served is kept even so
    b = packing_of(models[1], cache)
    assert set(cache.glob("*.weights")) == {b}


@pytest.mark.parametrize("mapped", [False, True])
def test_a_full_disk_costs_other_packings_only_if_that_makes_room(models, cache, mapped):
    older = {packing_of(folder, cache) for folder in models[:2]}
    live = load_model(models[0]) if mapped else None
    gc.collect()
    # The disk says that it has room for the new packing only once both of the older ones have gone.
    usage = shutil.disk_usage(cache)._replace(free=-min(older).stat().st_size // 2)
    with mock.patch.object(shutil, "disk_usage", return_value=usage):
        answer(models[2])
    assert older & set(cache.glob("*.weights")) == (older if live else set())


def test_leftovers_go_but_not_a_live_packers_files_or_a_strangers(models, cache):
    script = "import sys, pathlib, signal, support.native as n; from kvbaton_engine.backends.native import packing; "
    script += "packing.Weight.pack = lambda *_: (print(flush=True), signal.pause()); "
    script += "n.load_model(pathlib.Path(sys.argv[1]))"
    cache.mkdir()
    name = "0123456789abcdef" * 2
    for file in (f"{name}.digest", f"{name}.lock", f"{name}-{name[:16]}-v1.weights", "mine.weights", "mine.lock"):
        (cache / file).write_text("x")

    def others():
        return sorted(path.suffix for path in cache.iterdir() if path.suffix != ".contents" and path.stem != "mine")

    command = [sys.executable, "-c", script, models[1]]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as packer:
        try:
            assert packer.stdout.readline()
            answer(models[0])
            assert others() == [".lock", ".partial", ".weights"]
        finally:
            packer.send_signal(signal.SIGKILL)
    answer(models[0])
    assert others() == [".weights"]
    assert len(list(cache.glob("mine.*"))) == 2


@pytest.mark.parametrize("size", ["-1", "nan", "inf", "50GB"])
def test_a_bad_size_is_refused_by_name(models, monkeypatch, size):
    monkeypatch.setenv("KVBATON_CACHE_GB", size)
    with pytest.raises(SetupError, match="KVBATON_CACHE_GB must be a number"):
        load_model(models[0])
