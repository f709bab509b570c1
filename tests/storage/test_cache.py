"""The cache under damage, stopped jobs, forks and too much data."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec.asyn
import pytest

from indexer.storage import cache_file, copies, locks
from indexer.storage.cache import Cache
from indexer.storage.copies import DiskCopy
from indexer.storage.remote import store
from tdfs import Index, TdfsWarning, build_index
from tests.support.shards import overwrite

DATA = random.Random(0).randbytes(200_001)
FORK = multiprocessing.get_context("fork")


class Counted(DiskCopy):
    def __init__(self, key="shard a", data=DATA):
        self.inflations = 0

        def inflate():
            self.inflations += 1
            yield from (data[at : at + 30_000] for at in range(0, len(data), 30_000))

        super().__init__("a.tar.xz", len(data), inflate, key)


def succeeds_in_a_child(check):
    child = FORK.Process(target=lambda: sys.exit(not check()))
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("offset", [0, 16_383, 16_384, 200_000, 200_020, 200_106, 200_118])
def test_a_flipped_byte_anywhere_is_noticed(offset, is_open):
    stream = Counted()
    assert stream.read(0, len(DATA)) == DATA
    path = Cache().path("shard a")
    changed = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed:  # the clock of files is coarse
        os.utime(path)
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))
    stream = stream if is_open else Counted()
    for start in random.Random(0).sample(range(0, 200_000, 5000), 40):
        assert stream.read(start, 5001) == DATA[start : start + 5001]


@pytest.mark.parametrize("size", [0, 16, 16_384 + 8 + 16, 200_001])
def test_a_cut_entry_gives_no_wrong_size(size):
    os.truncate(Cache().ensure("shard a", [DATA]).path, size)
    assert Cache().ensure("shard a", [DATA]).size == len(DATA)


def test_an_entry_under_another_name_is_a_miss():
    cache = Cache()
    os.rename(cache.ensure("shard b", [DATA[::-1]]).path, cache.path("shard a"))
    assert Counted().read(0, 9) == DATA[:9]
    cache.put({"block 1": b"one"})
    cache.path("block 1").rename(cache.path("block 2"))
    assert cache.get("block 2") is None


def test_a_read_checks_its_own_pages_and_only_once(monkeypatch):
    stream, hashed, digest = Counted(), [], cache_file.xxh3_64_digest
    stream.read(0, 1)
    monkeypatch.setattr(cache_file, "xxh3_64_digest", lambda data: hashed.append(1) or digest(data))
    for _ in range(3):
        stream.read_many([100_000, 100_100, 32_760], [10, 10, 10])
    assert (len(hashed), stream.inflations) == (3, 1)


def test_damaged_downloads_and_piped_output_are_fetched_again(samples, folder, server):
    server.honours_range = False
    for source in (f"{server.url}/s-0.tar", f"pipe:cat {folder}/s-0.tar"):
        assert Index(source).read(slice(None)) == samples[:10]
        for entry in Cache().entries():
            overwrite(Path(entry.path), 512, b"damage")
        assert Index(source).read(slice(None)) == samples[:10]


def test_a_suspended_job_keeps_no_lock(monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.1)

    def stopping():
        yield DATA[:5]
        os.kill(os.getpid(), signal.SIGSTOP)
        yield DATA[5:]

    job = FORK.Process(target=lambda: Cache().ensure("shard a", stopping()))
    job.start()
    try:
        os.waitid(os.P_PID, job.pid, os.WSTOPPED)
        assert Counted().read(7, 9) == DATA[7:16]
    finally:
        os.kill(job.pid, signal.SIGCONT)
        job.join()
    later = Counted()
    assert (job.exitcode, later.read(0, len(DATA)), later.inflations) == (0, DATA, 0)


@pytest.mark.slow
def test_a_slow_job_keeps_its_lock(monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.5)
    started = threading.Event()

    def slowly():
        started.set()
        for at in range(0, len(DATA), 10_000):
            time.sleep(0.05)
            yield DATA[at : at + 10_000]

    threading.Thread(target=Cache().ensure, args=("shard a", slowly())).start()
    started.wait()
    waiter = Counted()
    assert (waiter.read(0, 9), waiter.inflations) == (DATA[:9], 0)


def test_a_lock_that_a_crash_left_empty_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.05)
    (path := tmp_path / "lock").touch()
    with locks.locked(path), locks.locked(path):
        assert path.stat().st_size
    assert not path.exists()


def test_a_forked_child_waits_for_its_parents_lock(tmp_path):
    def take_turn():
        with locks.locked(tmp_path / "lock"):
            sys.exit(not (tmp_path / "done").exists())

    with locks.locked(tmp_path / "lock"):
        (child := FORK.Process(target=take_turn)).start()
        child.join(0.2)
        (tmp_path / "done").touch()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("limit", ["0", "1GB"])
def test_a_mapping_holds_no_descriptor_and_no_damage(limit, monkeypatch):
    monkeypatch.setenv("TDFS_CACHE_SIZE", limit)
    first = Cache().mapped("rows", lambda: DATA)
    assert (first == DATA, first.readonly) == (True, True)
    for entry in Cache().entries():
        overwrite(Path(entry.path), 100_000, b"damage")
    descriptors = len(os.listdir("/proc/self/fd"))
    second = Cache().mapped("rows", lambda: DATA)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    Cache().clear()
    assert second == DATA


def test_writers_at_once_keep_to_the_limit(monkeypatch):
    monkeypatch.setenv("TDFS_CACHE_SIZE", "2MB")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: Cache().put({f"block {n}": DATA[:20_000]}), range(400)))
    assert 1_500_000 < sum(entry.size for entry in Cache().entries()) <= 2_000_000 + 8 * 21_000


def test_a_child_inherits_no_held_lock(samples, server, monkeypatch):
    index = build_index(f"{server.url}/s-0.tar")
    monkeypatch.setenv("TDFS_CACHE_SIZE", "0")
    stream = Counted()
    stream.read(0, 1)
    with store._lock, fsspec.asyn.get_lock(), copies._cursor(stream, os.getpid())._lock:
        assert succeeds_in_a_child(
            lambda: index.read([3]) == [samples[3]] and stream.read(5, 2) == DATA[5:7]
        )


def test_a_cache_that_cannot_hold_a_shard_warns(monkeypatch):
    monkeypatch.setenv("TDFS_CACHE_SIZE", "100KB")
    with pytest.warns(TdfsWarning, match=r"too small: a\.tar\.xz needs 200.*TDFS_CACHE_SIZE"):
        assert Counted().read(9, 2) == DATA[9:11]


def test_only_fetching_again_what_was_dropped_warns(large, server, monkeypatch):
    monkeypatch.setenv("TDFS_CACHE_SIZE", "1MB")
    index = Index(f"{server.url}/s-0.tar")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for warned in (0, 1, 1):
            for start in range(0, 200, 10):
                assert index.read(range(start, start + 10)) == large[start : start + 10]
            assert sum("too small" in str(warning.message) for warning in caught) == warned
