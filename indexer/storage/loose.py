"""Loose files as a shard: `FOLDER/*` is those in one folder, and `FOLDER/**` all below it.

Such a shard is known by its files' names alone, so indexing it asks nothing of each file.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import xxhash

from indexer.errors import MissingShardError, stale
from indexer.names import folder_of, to_bytes
from indexer.storage.cache import Cache
from indexer.storage.local import state_of, unreadable
from indexer.storage.locations import Access, as_path, is_local, join
from indexer.storage.stream import Folder, Origin, Stamp

_T = TypeVar("_T")

HERE, BELOW = "*", "**"
_WORTH_KEEPING = 256  # names in a folder
_MOST_NAMED = 16  # files of one extension
_SETTLED_NS = 2 * 10**9  # a clock this coarse could give a later change the same time


def is_loose(location: str) -> bool:
    return location.endswith(("/*", "/**", "/%2A", "/%2A%2A"))  # as HTTP has them too


class Survey(NamedTuple):
    """What one folder holds, with no object for each file. Hidden names are only among `folders`.

    `counts` and `examples` are by extension. An extension with few files has them all as examples.
    """

    folders: list[str]
    counts: dict[str, int]
    examples: dict[str, list[str]]
    digest: str  # of the files' names

    @classmethod
    def of(cls, files: Sequence[str], folders: list[str]) -> "Survey":
        shown = sorted(visible(files))
        extensions = extensions_of(shown)
        counts = Counter(extensions)
        examples = {
            one: [shown[extensions.index(one)]] for one in counts if counts[one] > _MOST_NAMED
        }
        few = counts.keys() - examples.keys()
        for name, extension in zip(shown, extensions, strict=True) if few else ():
            if extension in few:
                examples.setdefault(extension, []).append(name)
        return cls(folders, counts, examples, _digest(shown))

    def is_named_in_full(self, extension: str) -> bool:
        return self.counts[extension] <= _MOST_NAMED


def visible(names: Sequence[str]) -> list[str]:
    return [name for name in names if name[0] != "." and not name.endswith(".sqlite")]


def extensions_of(names: Sequence[str]) -> list[str]:
    """With their dots, as they are spelled. A name with no dot has none."""
    return [name[name.rfind(".") :] if "." in name else "" for name in names]


def list_folder(folder: str) -> tuple[list[str], list[str]]:
    """The names of its files and of its folders."""
    files, folders = list[str](), list[str]()
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():  # and not a link to nothing
                files.append(entry.name)
            elif entry.is_dir():
                folders.append(entry.name)
    return files, folders


def survey_of(folder: str) -> Survey:
    """A large folder is listed again only once its own time says that names have come or gone."""
    status = os.stat(folder)
    cache, key = Cache.for_results(), f"survey {folder!r} {state_of(status)}"
    if kept := cache.get(key):
        return Survey(*json.loads(kept))
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    files, folders = list_folder(folder)
    survey = Survey.of(files, folders)
    if is_settled and len(files) >= _WORTH_KEEPING:
        cache.put({key: json.dumps(survey).encode()})
    return survey


class LooseFile(NamedTuple):
    """One file as it is now. `mark` changes when it is written to."""

    location: str
    size: int
    mark: int
    remote: Origin | None = None

    def read(self, offset: int, size: int) -> bytes:
        if self.remote:
            return self.remote.read(offset, size)
        try:
            with open(self.location, "rb") as file:
                file.seek(offset)
                data, status = file.read(size), os.fstat(file.fileno())
        except OSError as error:
            raise unreadable(self.location, error) from None
        if (status.st_size, status.st_mtime_ns) != (self.size, self.mark):
            raise stale(self.location, "the file changed while it was being read")
        return data


class LooseFiles(Folder):
    """A reader takes the index's word for its stamp, so files may be added under a running job."""

    def __init__(self, location: str, access: Access, known: Stamp | None) -> None:
        self.name, self.folder, self._access = location, folder_of(location), access
        self.is_remote = not is_local(location)
        self._is_deep = as_path(location).endswith(BELOW)
        self._paths: list[str] | None = None
        if known and not access.follows_branches:
            self.stamp = known
        else:
            is_quick = known and not self.is_remote
            digests = self._local_digests() if is_quick else _digests(self.paths())
            self.stamp = Stamp(
                0, 0, self._version(), xxhash.xxh3_128_digest(json.dumps(sorted(digests)).encode())
            )

    def _version(self) -> str:
        """What a move of the folder keeps, and another with the same names in it lacks."""
        with suppress(OSError):
            status = os.stat(self.folder)
            return f"{status.st_ino}:{status.st_mtime_ns}"
        return ""

    def paths(self) -> list[str]:
        if self._paths is None:
            self._paths = sorted(self._remote_paths() if self.is_remote else self._local_paths())
        return self._paths

    def file(self, path: str) -> LooseFile:
        if self.is_remote:
            from indexer.storage.remote.file import RemoteFile

            file = RemoteFile(join(self.folder, f"./{path}"), self._access, None, is_sampled=False)
            return LooseFile(file.name, file.size, xxhash.xxh32_intdigest(to_bytes(file.tag)), file)
        location = f"{self.folder}/{path}"
        try:
            status = os.stat(location)
        except FileNotFoundError:
            raise stale(location, "the file is gone", MissingShardError) from None
        except OSError as error:
            raise unreadable(location, error) from None
        return LooseFile(location, status.st_size, status.st_mtime_ns)

    def read_file(self, path: str) -> bytes:
        file = self.file(path)
        return file.read(0, file.size)

    def _local_paths(self) -> Iterator[str]:
        for prefix, (files, _) in self._walk(list_folder, lambda found: found[1]):
            yield from map(prefix.__add__, visible(files))

    def _local_digests(self) -> list[tuple[str, str]]:
        surveys = self._walk(survey_of, lambda survey: survey.folders)
        return [(prefix, survey.digest) for prefix, survey in surveys if survey.counts]

    def _walk(
        self, look: Callable[[str], _T], folders_in: Callable[[_T], list[str]]
    ) -> Iterator[tuple[str, _T]]:
        """What is found in each folder, which is visited once however many links it has."""
        pending, visited = [""], set()
        while pending:
            folder = f"{self.folder}/{(prefix := pending.pop())}".rstrip("/")
            if self._is_deep and (real := os.path.realpath(folder)) in visited:
                continue
            try:
                found = look(folder)
            except OSError as error:
                raise unreadable(folder, error) from None
            yield prefix, found
            if self._is_deep:
                visited.add(real)
                pending += [f"{prefix}{name}/" for name in sorted(visible(folders_in(found)))[::-1]]

    def _remote_paths(self) -> list[str]:
        from indexer.storage.remote.store import list_files

        paths = list_files(f"{self.folder}/", self._access, lambda _: self._is_deep)
        shown = (path for path in visible(paths) if "/." not in path and path[-1] != "/")
        return [path for path in shown if self._is_deep or "/" not in path]


def _digests(paths: list[str]) -> list[tuple[str, str]]:
    """What the surveys of their folders have."""
    if "/" not in "".join(paths):
        return [("", _digest(paths))] if paths else []
    by_folder: dict[str, list[str]] = {}
    for folder, slash, name in (path.rpartition("/") for path in paths):
        by_folder.setdefault(folder + slash, []).append(name)
    return [(folder, _digest(names)) for folder, names in by_folder.items()]


def _digest(names: list[str]) -> str:
    return xxhash.xxh3_128_hexdigest(to_bytes("\0".join(names)))
