"""The `.tdfs` folder beside an index: its lock, its drafts, and the builds still in use.

Correctness rests on unique names, fsync and rename alone. The lock only saves duplicate work.
"""

import os
import shutil
import socket
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from indexer.database.catalog import Catalog
from indexer.database.connection import pinned_path, uri
from indexer.database.forking import fork_gate
from indexer.database.holds import remove_unless_held
from indexer.errors import TdfsError
from indexer.names import SIDE_FOLDER

_HEARTBEAT_SECONDS = 2.0
_ABANDONED_SECONDS = 60.0
_POLL_SECONDS = 0.05
_DRAFT_FILE = "index"


class Workspace:
    """Where the builds of one index are drafted, published and kept."""

    def __init__(self, index: Path) -> None:
        self.index = index
        self._folder = index.parent / SIDE_FOLDER
        self._lock = self._folder / f"{index.name}.lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        owner = self._acquire()
        done = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=(done,), daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join()
            self._release(owner.name)
            with suppress(OSError):
                self._folder.rmdir()  # succeeds only if a first build failed

    def new_draft(self) -> Path:
        folder = self._draft_folder()
        folder.mkdir()
        return folder / _DRAFT_FILE

    def claim_drafts(self) -> list[Catalog]:
        """The drafts of builds that did not finish, as far as they are sound."""
        drafts = []
        for folder in self._siblings("draft-"):
            # A builder that is in fact alive loses its path, and so cannot publish.
            claimed = self._draft_folder()
            with suppress(OSError, sqlite3.Error, TdfsError):
                folder.rename(claimed)
                draft = claimed / _DRAFT_FILE
                with (
                    fork_gate(),
                    closing(sqlite3.connect(uri(draft, "nolock=1&mode=rw"), uri=True)) as db,
                ):
                    is_sound = db.execute("PRAGMA quick_check").fetchall() == [("ok",)]
                if is_sound:
                    catalog = Catalog(draft, folder=str(self.index.parent))
                    catalog.shards()
                    drafts.append(catalog)
                    continue
            shutil.rmtree(claimed, ignore_errors=True)
        return drafts

    def publish(self, draft: Path, build_id: str, previous_id: str | None) -> None:
        """The previous build stays even if no hold shows, since another machine's may not."""
        _sync(draft)
        kept = {pinned_path(self.index, build_id): draft}
        if previous_id:
            kept[pinned_path(self.index, previous_id)] = self.index
        for link, target in kept.items():
            with suppress(OSError):  # the file system may have no hard links
                if link.exists() and not link.samefile(target):  # as `cp -r` leaves it
                    link.unlink()
                link.hardlink_to(target)
        draft.replace(self.index)
        with suppress(OSError):  # not every file system can sync a directory
            _sync(self.index.parent)
        for link in set(self._siblings("build-")) - set(kept):
            remove_unless_held(link)

    @staticmethod
    def discard(draft: Path) -> None:
        shutil.rmtree(draft.parent, ignore_errors=True)

    def _draft_folder(self) -> Path:
        return self._folder / f"{self.index.name}.draft-{uuid.uuid4().hex}"

    def _siblings(self, kind: str) -> list[Path]:
        prefix = f"{self.index.name}.{kind}"
        return [path for path in self._folder.iterdir() if path.name.startswith(prefix)]

    def _acquire(self) -> Path:
        owner = self._lock / f"{os.getpid()}@{_machine()}"
        last_beat, heard_at = None, time.monotonic()
        while True:
            with suppress(FileExistsError, FileNotFoundError):
                self._lock.mkdir(parents=True)
                owner.touch()
                return owner
            with suppress(FileNotFoundError):
                # Beats are compared with each other, because clocks differ between machines.
                beat, holders = self._lock.stat().st_mtime_ns, os.listdir(self._lock)
                if beat != last_beat:
                    last_beat, heard_at = beat, time.monotonic()
                patience = _ABANDONED_SECONDS if holders else _HEARTBEAT_SECONDS
                if time.monotonic() - heard_at > patience or any(map(_has_died, holders)):
                    self._release(*holders)
            time.sleep(_POLL_SECONDS)

    def _release(self, *holders: str) -> None:
        with suppress(FileNotFoundError):  # if the holder's file is gone, the lock is another's
            for holder in holders:
                (self._lock / holder).unlink()
            self._lock.rmdir()

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._lock)


def _machine() -> str:
    """Process ids mean something only within one host and, in containers, one namespace."""
    with suppress(OSError):
        return f"{socket.gethostname()}-{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def _has_died(holder: str) -> bool:
    pid, _, machine = holder.partition("@")
    if machine != _machine() or not pid.isdigit():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
