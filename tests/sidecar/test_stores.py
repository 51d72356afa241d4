"""The records of a tier, and the stores that keep them within a size."""

import errno
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton.setup_error import SetupError
from kvbaton.v1.transfer_pb2 import TierConfig
from kvbaton_sidecar.tiers.disk_store import DiskStore
from kvbaton_sidecar.tiers.record import seal, unseal
from kvbaton_sidecar.tiers.service import open_stores
from kvbaton_sidecar.tiers.store import HostStore

RECORD = bytes(range(256)) * 31
SIZE = 100_000
KEYS = [bytes([number]) * 16 for number in range(120)]


def used(store):
    return sum(path.stat().st_size for path in store.folder.iterdir())


def test_any_change_to_a_record_is_a_miss():
    fingerprint = b"f" * 32
    record = seal(KEYS[0], fingerprint, b"some KV")
    assert unseal(KEYS[0], fingerprint, record) == b"some KV"
    flipped = [record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :] for at in range(len(record))]
    for damaged in (*flipped, *(record[:length] for length in range(len(record))), record + b"\0"):
        assert unseal(KEYS[0], fingerprint, damaged) is None
    assert unseal(KEYS[1], fingerprint, record) is None
    assert unseal(KEYS[0], b"g" * 32, record) is None


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_least_recently_used_make_room(tmp_path, on_disk):
    store = DiskStore(tmp_path, SIZE) if on_disk else HostStore(SIZE)
    for key in KEYS[:40]:
        store.add(key, RECORD)
        store.touch(KEYS[0])
    store.add(KEYS[40], bytes(SIZE))
    kept = [key for key in KEYS if store.has(key)]
    assert kept == [KEYS[0], *KEYS[41 - len(kept) : 40]]
    assert 0.7 * SIZE < len(kept) * len(RECORD) <= SIZE
    assert (store.get(KEYS[0]), store.get(KEYS[1])) == (RECORD, None)


def test_writers_that_share_a_folder_keep_one_bound(tmp_path):
    def write(keys):
        store = DiskStore(tmp_path, SIZE)
        for key in keys:
            store.add(key, RECORD)
            with store._locked():  # else files come and go while they are being counted
                assert sum(size for _, size, _ in store._files()) <= SIZE
        return store

    with ThreadPoolExecutor(4) as threads:
        store, *_ = threads.map(write, (KEYS[first::3] for first in (0, 1, 2, 0)))
    assert SIZE / 2 < used(store) <= SIZE


@pytest.mark.parametrize("usage", [b"", b"0", b"\xff" * 30, b"0" * 20])
def test_a_new_writer_counts_what_others_have_left(tmp_path, usage):
    large = DiskStore(tmp_path, 10 * SIZE)
    for key in KEYS[:30]:
        large.add(key, RECORD)
    (large.folder / "usage").write_bytes(usage)
    (killed := large.folder / "00.partial").write_bytes(RECORD)
    (foreign := large.folder / "notes.txt").write_text("mine")
    os.utime(killed, (0, 0))
    os.utime(foreign, (0, 0))
    DiskStore(tmp_path, SIZE).add(KEYS[30], RECORD)
    assert used(large) <= SIZE
    assert (killed.exists(), foreign.exists(), large.has(KEYS[30])) == (False, True, True)


def test_files_are_private_even_in_a_folder_that_was_opened_up_or_deleted(tmp_path):
    store = DiskStore(tmp_path / "new", SIZE)
    for key, disturb in zip(KEYS, (lambda _: None, lambda path: path.chmod(0o777), shutil.rmtree), strict=False):
        disturb(store.folder)
        store.add(key, RECORD)
        assert store.has(key)
        assert stat.S_IMODE(store.folder.stat().st_mode) == 0o700
        assert {stat.S_IMODE(path.stat().st_mode) for path in store.folder.iterdir()} == {0o600}


def test_on_a_full_disk_old_blocks_give_way_and_no_part_is_left(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = DiskStore(tmp_path, 10 * SIZE)
    for key in KEYS[:10]:
        store.add(key, RECORD)
    monkeypatch.setattr("pathlib.Path.replace", full)
    with pytest.raises(OSError, match="No space"):
        store.add(KEYS[10], RECORD)
    assert {path.stem for path in store.folder.iterdir()} == {"usage", *(key.hex() for key in KEYS[1:10])}


def test_a_folder_that_cannot_serve_is_refused_by_name(tmp_path):
    (tmp_path / "file").touch()
    DiskStore(tmp_path, SIZE).folder.symlink_to(tmp_path)
    for path, reason in ((tmp_path / "file", "Not a directory"), (tmp_path, "it is a link")):
        with pytest.raises(SetupError, match=f"{reason}.*disk_cache_path"):
            open_stores(TierConfig(disk_bytes=SIZE, disk_path=str(path)), check=True)
