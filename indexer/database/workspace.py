"""The `.tdfs` folder beside an index: its lock, its drafts, and the builds still in use.

Correctness rests on unique names, fsync and rename alone. The lock only saves duplicate work.
"""

import os
import shutil
import sqlite3
import stat
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from indexer.database.catalog import Catalog
from indexer.database.connection import Database, fork_gate, pinned_path, uri
from indexer.database.segments import folder_for_segments, remove_unless_needed
from indexer.errors import TdfsError
from indexer.names import SIDE_FOLDER
from indexer.storage.local import sync
from indexer.storage.locks import locked, remove_unless_held

_DRAFT_FILE = "index"
_ACL = "system.posix_acl_access"


class Workspace:
    """Where the builds of one index are drafted, published and kept."""

    def __init__(self, index: Path) -> None:
        self.index = index
        self._folder = index.parent / SIDE_FOLDER

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with locked(self._folder / f"{self.index.name}.lease"):
                yield
        finally:
            with suppress(OSError):
                self._folder.rmdir()  # succeeds only if a first build failed

    def new_draft(self) -> Path:
        folder = self._draft_folder()
        is_private = self.index.exists() and not self.index.stat().st_mode & stat.S_IROTH
        folder.mkdir(0o700 if is_private else 0o777)
        return folder / _DRAFT_FILE

    def claim_drafts(self) -> list[Catalog]:
        """The drafts of builds that did not finish, as far as they are intact."""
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
                    is_intact = db.execute("PRAGMA quick_check").fetchall() == [("ok",)]
                if is_intact:
                    catalog = Catalog(draft, folder=str(self.index.parent))
                    catalog.shards()
                    drafts.append(catalog)
                    continue
            shutil.rmtree(claimed, ignore_errors=True)
        return drafts

    def publish(self, draft: Path, build_id: str, previous: Database | None) -> None:
        """The previous build stays even if no hold shows, since another machine's may not."""
        if self.index.exists():
            for path in draft, *self._siblings("build-"), *self._siblings("format-"):
                with suppress(OSError):  # it is another user's, or the file system has no modes
                    _copy_permissions(self.index, path)
        sync(draft)
        kept = {pinned_path(self.index, build_id): draft}
        if previous:
            kept[pinned_path(self.index, previous.build_id)] = self.index
        elif self.index.exists():  # it is damaged, and may hold values that can be rescued by hand
            kept[self._folder / f"{self.index.name}.damaged"] = self.index
        for link, target in kept.items():
            with suppress(OSError):  # the file system may have no hard links
                if link.exists() and not link.samefile(target):  # as `cp -r` leaves it
                    link.unlink()
                link.hardlink_to(target)
        draft.replace(self.index)
        with suppress(OSError):  # not every file system can sync a directory
            sync(self.index.parent)
        for link in set(self._siblings("build-")) - set(kept):
            remove_unless_held(link)
        if (segments := folder_for_segments(self.index)).exists():
            remove_unless_needed(segments, [self.index, *self._siblings("build-")])

    def publish_segment(self, draft: Path) -> Path:
        """Any process may do this, without the lock."""
        with suppress(OSError):  # there is no manifest yet, or it is another user's
            _copy_permissions(self.index, draft)
        sync(draft)
        return draft.replace(draft.with_suffix(".sqlite"))

    @staticmethod
    def discard(draft: Path) -> None:
        shutil.rmtree(draft.parent, ignore_errors=True)

    def _draft_folder(self) -> Path:
        return self._folder / f"{self.index.name}.draft-{uuid.uuid4().hex}"

    def _siblings(self, kind: str) -> list[Path]:
        prefix = f"{self.index.name}.{kind}"
        return [path for path in self._folder.iterdir() if path.name.startswith(prefix)]


def _copy_permissions(source: Path, target: Path) -> None:
    if source.samefile(target):
        return
    status = source.stat()
    for owners in (-1, status.st_gid), (status.st_uid, -1):
        with suppress(OSError):  # only root may give a file away
            os.chown(target, *owners)
    with suppress(OSError, AttributeError):  # there is none, or this is not Linux
        os.removexattr(target, _ACL)
    with suppress(OSError, AttributeError):
        os.setxattr(target, _ACL, os.getxattr(source, _ACL))
    mode = stat.S_IMODE(status.st_mode)
    if target.stat().st_gid != status.st_gid:  # another group gets only what everyone has
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    target.chmod(mode)
