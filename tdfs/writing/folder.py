"""Naming shards and making them appear: whole, on disk, and never over a file that is to stay."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
import weakref
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from indexer import hold_alone
from indexer.names import DRAFTS_PREFIX, REPLACING
from indexer.units import counted
from tdfs.writing.base import ShardExistsError, WriteError

_SUFFIXES = (".tar", ".tar.zst", ".tdz", ".mds", ".mds.zst")
# streaming inflates a shard beside its compressed file, so all these are one shard.
_MDS_FORMS = re.compile(r"(?<=\.mds)\.(?:zstd?|gz|bz2|br|snappy)\Z")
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
        self.has_files = self.suffix.startswith(".tar")  # whose names hold the keys
        self.is_mds = self.suffix.startswith(".mds")
        self.is_numbered = bool(numbers)
        start, end = numbers[0].span() if numbers else (len(name), len(name))
        self._head, self._tail = _literal(name[:start]), _literal(name[end:])
        self._width = int(numbers[0][1] or 0) if numbers else 0

    def path(self, number: int) -> Path:
        digits = str(number).zfill(self._width) if self.is_numbered else ""
        return self.folder / f"{self._head}{digits}{self._tail}"

    def existing(self) -> list[Path]:
        """The files that have one of its names, in order."""
        return [self.folder / name for _, name in sorted(self._files())]

    def next_number(self) -> int:
        """One more than the highest that is taken."""
        return max((number for number, _ in self._files()), default=-1) + 1

    def number_of(self, name: str) -> int | None:
        """None if the name is not one of its own."""
        name = plain_name(name)
        digits = name.removeprefix(self._head).removesuffix(plain_name(self._tail))
        number = int(digits) if digits.isdecimal() else 0
        return number if plain_name(self.path(number).name) == name else None

    def _files(self) -> list[tuple[int, str]]:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        return [(number, name) for name in names if (number := self.number_of(name)) is not None]


def plain_name(name: str) -> str:
    """The name that an MDS shard has when it is not compressed. Any other name stays."""
    return _MDS_FORMS.sub("", name)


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

    Correctness rests on unique names, fsync and hard links. A writer holds that folder only to
    tell its drafts from a killed one's.

    Attributes:
        key_prefix: Keeps the default keys apart from those of every other writer of the pattern.
    """

    def __init__(self, pattern: Pattern, *, overwrite: bool, append: bool) -> None:
        if append and overwrite:
            raise ValueError(f"{pattern.text}: append and overwrite cannot go together")
        if append and not pattern.is_numbered:
            raise ValueError(f"{pattern.text}: appending needs a number in the name, such as %05d")
        self._pattern, self._overwrite, self._append = pattern, overwrite, append
        digest = hashlib.sha256(os.fsencode(plain_name(pattern.path(0).name))).hexdigest()[:16]
        self._drafts_name = f"{DRAFTS_PREFIX}{digest}"
        self._drafts, self._is_shared = pattern.folder / self._drafts_name, False
        self.published: list[Path] = []
        self._held_back: list[Path] = []
        self._lock: weakref.finalize[[int], OutputFolder] | None = None
        self._number, self.key_prefix = 0, ""  # of the next shard to be published
        if append:
            self._start_appending()
        elif (self._drafts / REPLACING).exists() and self._claim(self._drafts):
            self.release()
        existing = [] if append else pattern.existing()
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

    @property
    def _next_number(self) -> int:
        return self._number + len(self._held_back)

    @property
    def next_path(self) -> Path:
        return self._pattern.path(self._next_number)

    def is_shared(self) -> bool:
        """Whether another writer has appended since this one began, or is about to."""
        self._is_shared = (
            self._is_shared
            or len(list(self._pattern.folder.glob(f"{self._drafts_name}*"))) > 1
            or self._pattern.next_number() > self._number
        )
        return self._is_shared

    def new_draft(self) -> BinaryIO:
        if self._lock is None and not self._claim(self._drafts):
            raise WriteError(
                "another writer is writing these shards",
                shard=str(self.next_path),
                remedy="Give each writer a pattern of its own, or let them all append.",
            )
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
        new = {self._pattern.path(n).name: draft.name for n, draft in enumerate(self._held_back)}
        old = [path.name for path in self._pattern.existing()]
        with open(self._drafts / "list", "w") as file:
            json.dump({"pattern": self._pattern.text, "old": old, "new": new}, file)
            file.flush()
            os.fsync(file.fileno())
        # From here on, the next writer of the pattern finishes whatever this one does not.
        os.replace(file.name, self._drafts / REPLACING)
        self._sync(self._drafts)
        self._held_back, self.published = [], self._finish_replacing()

    def release(self) -> None:
        """Remove whatever was not published, unless the shards that it replaces are gone."""
        if self._lock and self._lock.alive:
            if not (self._drafts / REPLACING).exists():
                shutil.rmtree(self._drafts, ignore_errors=True)
            self._lock()
        self._lock = None

    def _finish_replacing(self) -> list[Path]:
        listed = json.loads((self._drafts / REPLACING).read_bytes())
        folder = self._pattern.folder
        new = {folder / name: self._drafts / draft for name, draft in listed["new"].items()}
        self._replace([folder / name for name in listed["old"]], new)
        (self._drafts / REPLACING).unlink()
        return list(new)

    def _replace(self, old: list[Path], new: dict[Path, Path]) -> None:
        """`new` has the draft of each shard. This can be repeated from wherever it was stopped."""
        waiting = {path: draft for path, draft in new.items() if draft.exists()}
        first = next(iter(new))  # which stays until it is replaced, so the folder is never empty
        for path in reversed(old):
            if path != first and (path in waiting or path not in new):
                path.unlink(missing_ok=True)
        self._sync()
        for path, draft in waiting.items():
            draft.replace(path)
        self._sync()

    def _start_appending(self) -> None:
        """Writers that append at the same time each take a slot, with a folder for its drafts."""
        first = self._drafts
        slot = next(n for n in count() if self._claim(Path(f"{first}-{n}") if n else first))
        # Listed under the lock, so the slot's next writer starts after all that this one writes.
        self._number = self._pattern.next_number()
        if self._number or slot:
            self.key_prefix = f"{self._number}_{slot}_"

    def _claim(self, drafts: Path) -> bool:
        """Take a folder for drafts, unless a live writer has it."""
        drafts.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            drafts.mkdir()
        with ExitStack() as unless_claimed:
            try:
                descriptor = os.open(drafts, os.O_RDONLY | os.O_DIRECTORY)
                unless_claimed.callback(os.close, descriptor)
                # Without locks, nothing says that the writer of other drafts is dead.
                abandoned = list(drafts.iterdir()) if hold_alone(descriptor) else []
                if not os.path.samestat(os.fstat(descriptor), drafts.stat()):
                    return False
            except (BlockingIOError, FileNotFoundError):  # its writer is busy, or just closing
                return False
            unless_claimed.pop_all()
        self._drafts, self._lock = drafts, weakref.finalize(self, os.close, descriptor)
        self._lock.atexit = False  # a writer that was never closed needs it then
        if (drafts / REPLACING).exists():
            self._finish_replacing()
        for draft in abandoned:
            draft.unlink(missing_ok=True)
        return True

    def _publish(self, draft: Path) -> None:
        path = self._pattern.path
        if self._overwrite:
            draft.replace(path(self._number))
        elif self._append:
            self._move_to_the_end(draft)
        elif not _move_if_free(draft, taken := path(self._number)):
            raise appeared(taken)
        self.published.append(path(self._number))
        self._number += 1
        self._sync()

    def _move_to_the_end(self, draft: Path) -> None:
        """Other writers may have added shards meanwhile, and someone may have deleted old ones."""
        pattern = self._pattern
        if not os.path.lexists(pattern.path(self._number - 1)):
            self._number = max(self._number, pattern.next_number())
        while not _move_if_free(draft, pattern.path(self._number)):
            self._number = max(self._number + 1, pattern.next_number())

    def _sync(self, folder: Path | None = None) -> None:
        descriptor = os.open(folder or self._pattern.folder, os.O_RDONLY)
        with suppress(OSError):  # not every file system can sync a directory
            os.fsync(descriptor)
        os.close(descriptor)


def appeared(path: Path) -> ShardExistsError:
    return ShardExistsError("appeared while it was being written", shard=str(path), remedy=_REMEDY)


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
