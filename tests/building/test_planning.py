"""A refresh lists and plans once, and never publishes a plan that another build has overtaken."""

import os
import threading

from indexer.building import plan
from indexer.database.workspace import Workspace
from tdfs import Index, build_index
from tests.support.shards import numbered_tar


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: calls.append(str(a[0])) or original(*a))
    return calls


def test_a_refresh_lists_the_folder_and_looks_at_each_shard_once(samples, folder, monkeypatch):
    build_index(folder)
    numbered_tar(folder / "s-3.tar", [30])
    listed, opened = (
        counting(monkeypatch, os, "listdir"),
        counting(monkeypatch, plan, "open_whole"),
    )
    assert len(build_index(folder)) == 31
    assert listed.count(str(folder)) == 1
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
