"""Naming shards and making them appear: whole, on disk, and never over a file that is to stay."""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from indexer import counted
from tdfs.writing.target import ShardExistsError, WriteError

_SUFFIXES = (".tar", ".tar.zst", ".tdz")
_CONVERSION = re.compile(r"%%|%(?:0(\d{1,2}))?d")
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_REMEDY = "Choose another name, or ask to overwrite."


class Pattern:
    """The names of a series of shards, as in `out/train-%05d.tar`.

    `%d` or `%05d` in the file name is the number, `%%` is `%`, and any other `%` is itself.
    """

    def __init__(self, pattern: str | os.PathLike[str]) -> None:
        self.text = os.fspath(pattern)
        folder, name = os.path.split(self.text)
        numbers = _numbers_in(name)
        if cause := _fault(self.text, name, len(numbers)):
            raise ValueError(f"{self.text}: {cause}")
        self.folder = Path(os.path.expanduser(_literal(folder))).resolve()
        self.suffix = next(filter(name.endswith, _SUFFIXES))
        self.is_numbered = bool(numbers)
        start, end = numbers[0].span() if numbers else (len(name), len(name))
        self._head, self._tail = _literal(name[:start]), _literal(name[end:])
        self._width = int(numbers[0][1] or 0) if numbers else 0

    def path(self, number: int) -> Path:
        digits = str(number).zfill(self._width) if self.is_numbered else ""
        return self.folder / f"{self._head}{digits}{self._tail}"

    def existing(self) -> list[Path]:
        """The files that have one of its names, in order."""
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        numbers = (self._number_of(name) for name in names)
        return list(map(self.path, sorted(number for number in numbers if number is not None)))

    def _number_of(self, name: str) -> int | None:
        digits = name.removeprefix(self._head).removesuffix(self._tail)
        number = int(digits) if digits.isdecimal() else 0
        return number if self.path(number).name == name else None


def _numbers_in(text: str) -> list[re.Match[str]]:
    return [match for match in _CONVERSION.finditer(text) if match[0] != "%%"]


def _literal(text: str) -> str:
    return text.replace("%%", "%")


def _fault(text: str, name: str, numbers: int) -> str | None:
    if "\0" in text or re.match(r"\w+://|pipe:", text):
        return "shards are written to a local path"
    if not name.endswith(_SUFFIXES):
        return f"the name must end in one of {', '.join(_SUFFIXES)}"
    if name.startswith("."):
        return "the name starts with a dot, which would hide the shards from indexing"
    if re.search(r"\{\d+\.\.\d+\}", name):
        return "a brace list names shards to read; to number new ones, write as in %05d"
    if numbers > 1:
        return "the name has more than one number; write %% for a percent sign"
    if not numbers and _numbers_in(text):
        return "the number must be in the file's name, not in a folder's"
    return None


class OutputFolder:
    """Shards are drafted in a dot-folder, which indexing passes over.

    Correctness rests on unique names, fsync and hard links. The lock only tells a live writer's
    drafts from a killed one's.
    """

    def __init__(self, pattern: Pattern, *, overwrite: bool) -> None:
        self._pattern, self._overwrite = pattern, overwrite
        digest = hashlib.sha256(os.fsencode(pattern.path(0).name)).hexdigest()[:16]
        self._drafts = pattern.folder / f".tdfs-writing-{digest}"
        self.published: list[Path] = []
        self._held_back: list[Path] = []
        self._lock: weakref.finalize[[int], OutputFolder] | None = None
        existing = pattern.existing()
        if existing and not overwrite:
            in_all = f" ({counted(len(existing), 'shard')} in all)" if existing[1:] else ""
            raise ShardExistsError(
                f"already exists{in_all}", shard=str(existing[0]), remedy=_REMEDY
            )
        if folders := [path for path in existing if path.is_dir()]:
            raise ShardExistsError(
                "this is a folder, which is never overwritten", shard=str(folders[0])
            )
        self.is_replacing = bool(existing)
        self._is_half_replaced = False

    @property
    def _next_number(self) -> int:
        return len(self.published) + len(self._held_back)

    @property
    def next_path(self) -> Path:
        return self._pattern.path(self._next_number)

    def new_draft(self) -> BinaryIO:
        if self._lock is None:
            self._claim()
        return open(self._drafts / f"{self._next_number}-{uuid.uuid4().hex}", "xb")

    def accept(self, draft: BinaryIO) -> None:
        """Publish a finished draft. One that replaces older shards waits for `commit`."""
        draft.flush()
        os.fsync(draft.fileno())
        draft.close()
        if self.is_replacing:
            self._held_back.append(Path(draft.name))
        else:
            self._publish(Path(draft.name))

    def commit(self) -> None:
        """Replace the older shards, so that at no moment are old and new side by side."""
        if not self._held_back:
            return
        self._is_half_replaced = True
        for path in reversed(self._pattern.existing()):
            if path != self._pattern.path(0):
                path.unlink()
        self._sync()
        while self._held_back:
            self._publish(self._held_back.pop(0))
        self._is_half_replaced = False

    def release(self) -> None:
        """Remove whatever was not published, unless the shards that it replaces are gone."""
        if self._lock and self._lock.alive:
            if not self._is_half_replaced:
                shutil.rmtree(self._drafts, ignore_errors=True)
            self._lock()

    def _claim(self) -> None:
        self._drafts.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._drafts, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise WriteError(
                "another writer is writing these shards",
                shard=str(self.next_path),
                remedy="Give each writer a pattern of its own.",
            ) from None
        except OSError:
            abandoned = []  # without locks, nothing says that their writer is dead
        else:
            abandoned = list(self._drafts.iterdir())
        self._lock = weakref.finalize(self, os.close, descriptor)
        for draft in abandoned:
            draft.unlink(missing_ok=True)

    def _publish(self, draft: Path) -> None:
        path = self._pattern.path(len(self.published))
        if self._overwrite:
            draft.replace(path)
        elif not _move_if_free(draft, path):
            raise ShardExistsError(
                "appeared while it was being written", shard=str(path), remedy=_REMEDY
            )
        self.published.append(path)
        self._sync()

    def _sync(self) -> None:
        descriptor = os.open(self._pattern.folder, os.O_RDONLY)
        with suppress(OSError):  # not every file system can sync a directory
            os.fsync(descriptor)
        os.close(descriptor)


def _move_if_free(draft: Path, path: Path) -> bool:
    try:
        path.hardlink_to(draft)  # unlike a rename, this fails if the name is taken
    except OSError as error:
        if os.path.lexists(path):
            return False
        if error.errno not in _NO_HARD_LINKS:
            raise
        draft.rename(path)
    else:
        draft.unlink()
    return True
