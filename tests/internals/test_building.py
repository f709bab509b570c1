"""The costs and races of a build, which only its private parts can bring about."""

import os
import signal
import sys
import threading
from concurrent.futures import BrokenExecutor
from multiprocessing.connection import Connection

import pytest

from indexer.building import plan, unfinished
from indexer.building.workers import ProcessPool
from indexer.database import draft
from indexer.database.catalog import Catalog
from indexer.database.workspace import Workspace
from tdfs import Index, TdfsError, TdfsWarning, build_index
from tests.building.test_growing_tables import WAITS, refreshed, start, write
from tests.support.shards import numbered_tar


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(str(a[0])) or original(*a))
    return calls


def test_a_refresh_lists_the_folder_and_looks_at_each_shard_once(samples, folder, monkeypatch):
    build_index(folder)
    numbered_tar(folder / "s-3.tar", [30])
    listed, opened = (
        counting(monkeypatch, os, "scandir"),
        counting(monkeypatch, plan, "open_whole"),
    )
    assert len(build_index(folder)) == 31
    # For shards, and for a writer that was stopped. Python 3.13's glob keeps its own `scandir`.
    assert listed.count(str(folder)) == (2 if sys.version_info < (3, 13) else 1)
    assert opened == [str(folder / f"s-{n}.tar") for n in range(3)]


def test_a_build_that_waited_for_the_lock_does_not_undo_a_newer_one(samples, folder, monkeypatch):
    has_planned, may_lock = threading.Event(), threading.Event()
    locked = Workspace.locked

    def late_lock(workspace):
        if threading.current_thread() is late:
            has_planned.set()
            may_lock.wait(60)
        return locked(workspace)

    monkeypatch.setattr(Workspace, "locked", late_lock)
    late = threading.Thread(target=build_index, args=(folder,))
    late.start()
    assert has_planned.wait(60)
    numbered_tar(folder / "s-3.tar", [30])
    build_index(folder)
    may_lock.set()
    late.join()
    assert len(Index(folder / "tdfs.sqlite")) == 31


def test_failed_builds_leave_one_draft_between_them(samples, folder, monkeypatch):
    monkeypatch.setattr(draft, "_CHECKPOINT_SECONDS", 0)
    (folder / "z.tar").write_bytes((folder / "s-0.tar").read_bytes()[:550])
    for _ in range(3):
        with pytest.raises(TdfsError, match=r"z\.tar"):
            build_index(folder)
    assert len(list((folder / ".tdfs").glob("*draft-*"))) == 1


def test_a_stalled_copy_is_skipped_however_many_shards_follow(samples, folder, monkeypatch):
    monkeypatch.setattr(unfinished, "_MOST_HELD_SAMPLES", 5)
    build_index(folder)
    (folder / "t.tar").write_bytes((folder / "s-0.tar").read_bytes()[:550])
    more = [numbered_tar(folder / f"u-{n}.tar", [100 + n])[0] for n in range(40)]
    with pytest.warns(TdfsWarning, match=r"t\.tar"):
        assert Index(folder).read(range(70)) == samples + more


def test_a_file_that_changes_after_it_was_tried(folder, monkeypatch):
    dataset = start(folder)
    write(folder / "0.csv", range(3))
    monkeypatch.setattr(unfinished, "_why_unfinished", lambda *_: write(folder / "0.csv", range(4)))
    values, said = refreshed(dataset)
    assert (values, WAITS in said) == ([1000, 1001], True)


def test_a_child_forked_while_a_thread_first_asks_the_index_for_something(samples, folder):
    catalog = Catalog(build_index(folder).path)
    is_asking, has_forked, rows = threading.Event(), threading.Event(), catalog.database.rows

    def slow_rows(*query):
        if threading.current_thread() is asker:
            is_asking.set()
            has_forked.wait(60)
        return rows(*query)

    catalog.database.rows = slow_rows
    (asker := threading.Thread(target=lambda: catalog.segments)).start()
    assert is_asking.wait(60)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        os._exit(catalog.segments is not None)
    has_forked.set()
    asker.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_worker_killed_while_it_sends_its_result():
    with ProcessPool(2) as pool:
        assert pool.submit(pow, 2, 3).result() == 8
        with pytest.raises(BrokenExecutor):
            pool.submit(die_while_sending).result(timeout=20)


def die_while_sending():
    def send_half(connection, data):
        os.write(connection.fileno(), data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Connection._send = send_half
    return bytes(1000)
