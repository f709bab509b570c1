"""Opening a shard by its location, whether it is one file or was cut into several."""

import hashlib
import json
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeAlias

from indexer.errors import stale
from indexer.names import to_bytes
from indexer.storage.local import LocalFile, LocalFolder
from indexer.storage.locations import Access, is_local, is_url
from indexer.storage.loose import LooseFiles, is_loose
from indexer.storage.pipe import PipedFile
from indexer.storage.stream import Origin, Stamp, thread_map

# What each part adds to the archive's name, such as `.aa`, with its stamp if one is known.
PartStamps: TypeAlias = Mapping[str, Stamp | None]


def open_origin(location: str, access: Access, known: Stamp | None = None) -> Origin:
    """A `known` stamp that still holds spares reading any of the shard."""
    if is_loose(location):
        return LooseFiles(location, access, known)
    if is_local(location):
        return LocalFolder(location) if os.path.isdir(location) else LocalFile(location, known)
    if not is_url(location):
        return PipedFile(location, access.command(location), known)
    from indexer.storage.remote.file import (
        RemoteFile,  # fsspec is slow to import
        RemoteFolder,
    )

    return (RemoteFolder if location.endswith("/") else RemoteFile)(location, access, known)


def open_whole(
    location: str, parts: PartStamps, access: Access, known: Stamp | None = None
) -> Origin:
    """A shard that is in these parts, or in one file if there are none."""
    return JoinedFile(location, parts, access) if parts else open_origin(location, access, known)


def stamps_from_json(text: str) -> PartStamps:
    def stamp(size: int, mtime_ns: int, version: str, digest: str) -> Stamp:
        return Stamp(size, mtime_ns, version, bytes.fromhex(digest))

    return {name: stamp(*own) if own else None for name, own in json.loads(text).items()}


class JoinedFile(Origin):
    """Each part checks itself as it is read, and a change to any of them changes the stamp."""

    def __init__(self, location: str, parts: PartStamps, access: Access) -> None:
        self.name, self.is_remote = location, not is_local(location)
        self.endings = list(parts)
        self.files = thread_map(
            lambda end: open_origin(location + end, access, parts[end]),
            [*parts],
            when=self.is_remote,
        )
        self._starts = list(accumulate((file.size for file in self.files), initial=0))
        self.size = self._starts[-1]
        _, times, versions, fingerprints = zip(*(file.stamp for file in self.files), strict=True)
        # A local version keeps its three fields, by which a chmod is told from a copy.
        fields = zip(*([v] if self.is_remote else v.split(":") for v in versions), strict=True)
        version = ":".join(_digest(to_bytes(" ".join(values))).hex() for values in fields)
        self.stamp = Stamp(self.size, max(times), version, _digest(b"".join(fingerprints)))

    def stamps_as_json(self) -> str:
        stamps = {end: file.stamp for end, file in zip(self.endings, self.files, strict=True)}
        return json.dumps(stamps, default=bytes.hex)

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        def read(run: tuple[int, list[tuple[int, int, int]]]) -> list[tuple[int, bytes]]:
            positions, starts, lengths = zip(*run[1], strict=True)
            return list(zip(positions, self.files[run[0]].read_many(starts, lengths), strict=True))

        pieces: list[list[bytes]] = [[] for _ in offsets]
        for found in thread_map(read, self._by_part(offsets, sizes), when=self.is_remote):
            for position, piece in found:
                pieces[position].append(piece)
        return list(map(b"".join, pieces))

    def quick_reader(self) -> Callable[[memoryview, int], int]:
        def read_into(buffer: memoryview, offset: int) -> int:
            done = 0
            for part, start, size in self._cut(offset, min(len(buffer), self.size - offset)):
                done += self.files[part].quick_reader()(buffer[done : done + size], start)
            return done

        return read_into

    def is_warm(self, offset: int) -> bool:
        places = self._cut(offset, min(1, self.size - offset))
        return all(self.files[part].is_warm(start) for part, start, _ in places)

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        within = [min(size, self.size - at) for at, size in zip(offsets, sizes, strict=True)]
        for part, spans in self._by_part(offsets, within):
            _, starts, lengths = zip(*spans, strict=True)
            self.files[part].prefetch(starts, lengths)

    def check(self) -> None:
        for file in self.files:
            file.check()

    def _by_part(
        self, offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[tuple[int, list[tuple[int, int, int]]]]:
        """The parts in order, each with a position among the ranges, a start and a size."""
        spans = defaultdict(list)
        for position, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
            for part, start, length in self._cut(offset, size):
                spans[part].append((position, start, length))
        return sorted(spans.items())

    def _cut(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        if offset + size > self.size:
            raise stale(self.name, "the shard is shorter than its index says")
        while size > 0:
            part = bisect_right(self._starts, offset) - 1
            length = min(size, self._starts[part + 1] - offset)
            yield part, offset - self._starts[part], length
            offset, size = offset + length, size - length


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
