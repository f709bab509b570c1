"""Shards behind URLs: one version of an object, read through the disk cache; or a folder."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from indexer.cached import cached_property
from indexer.errors import MissingShardError, stale
from indexer.names import to_bytes
from indexer.storage.cache import Cache
from indexer.storage.copies import DiskCopy
from indexer.storage.locations import Access, join
from indexer.storage.remote.objects import Blocks, RemoteObject
from indexer.storage.remote.store import Identity, RangeIgnoredError, list_files
from indexer.storage.stream import Folder, Origin, ReadMany, Stamp, fingerprint

_SMALLEST_WINDOW, _FIRST_WINDOW, _LARGEST_WINDOW = 256 << 10, 8 << 20, 32 << 20
_COMMIT_MARK = "\n@"


class RemoteFile(Origin):
    """Read by range, or from a whole copy in the cache if the server ignores ranges."""

    is_remote = True

    def __init__(
        self, location: str, access: Access, known: Stamp | None, *, is_sampled: bool = True
    ) -> None:
        """One that is not sampled has no fingerprint, which saves a request."""
        self.name, self._is_sampled = location, is_sampled
        self._remote = RemoteObject(location, access, known and self._as_indexed(known))
        self.size, self.tag, *_ = self._remote.identity
        self._window = 0, b""
        self._whole: DiskCopy | None = None
        self._whole_key = f"download {self._remote.key}"
        with suppress(OSError):
            copy = Cache().path(self._whole_key)
            if not known and not self.tag:
                copy.unlink()  # nothing says that it is still the same
            elif copy.exists():
                self._use_whole()
        self.stamp = self._inspect(known, repins=access.follows_branches)
        self._remote.fingerprint = self.stamp.fingerprint
        self._blocks = Blocks(self._remote, self.stamp.fingerprint)

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        start, held = self._window
        ranges = [(at - start, at - start + size) for at, size in zip(offsets, sizes, strict=True)]
        if all(low >= 0 and high <= len(held) for low, high in ranges):
            return [held[low:high] for low, high in ranges]
        if any(start + high > self.size for _, high in ranges):
            raise stale(self.name, "the shard is shorter than its index says")
        return self._by_range(self._blocks.read_many, offsets, sizes)

    def quick_reader(self) -> Callable[[memoryview, int], int]:
        """For scans, which pass through in large windows and would only flush the cache."""

        def read_into(buffer: memoryview, offset: int) -> int:
            size = max(0, min(len(buffer), self.size - offset))
            start, held = self._window
            if offset < self.size and not start <= offset <= start + len(held) - size:
                start, held = self._window = offset, self._next_window(offset, size)
            buffer[:size] = memoryview(held)[offset - start : offset - start + size]
            return size

        return read_into

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        if not self._whole:
            try:
                self._blocks.prefetch(offsets, sizes)
            except RangeIgnoredError:
                self._use_whole()

    def check(self) -> None:
        """Every response is checked."""

    def _next_window(self, offset: int, size: int) -> bytes:
        start, held = self._window
        kept = held[offset - start :] if start <= offset else b""
        # Streaming past a member this large would cost more than the request it saves.
        is_far = offset - start - len(held) > _LARGEST_WINDOW
        wanted = (
            _SMALLEST_WINDOW if is_far else min(4 * len(held) or _FIRST_WINDOW, _LARGEST_WINDOW)
        )
        first = offset + len(kept)
        length = min(max(wanted, size), self.size - first)
        read = partial(self._blocks.read_many, keep=False)
        return kept + self._by_range(read, [first], [length])[0]

    def _by_range(
        self, read: ReadMany, offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        if not self._whole:
            with suppress(RangeIgnoredError):
                return read(offsets, sizes)
        return (self._whole or self._use_whole()).read_many(offsets, sizes)

    def _use_whole(self) -> DiskCopy:
        self._whole = DiskCopy(self.name, self.size, self._remote.download, self._whole_key)
        return self._whole

    def _as_indexed(self, known: Stamp) -> Identity:
        """A tag and a commit say nothing of a copy that is elsewhere."""
        place, _, rest = known.version.partition(" ")
        if place != _digest(self.name):
            return Identity(known.size, "")
        return Identity(known.size, rest.partition("\n")[0], commit=rest.partition(_COMMIT_MARK)[2])

    def _inspect(self, known: Stamp | None, *, repins: bool) -> Stamp:
        # A copy elsewhere has a tag of its own, so tags are compared only at one place.
        identity, place = self._remote.identity, _digest(self.name) + " "
        version = place + self.tag + (f"\n{_digest(identity.server)}" if identity.server else "")
        version += _COMMIT_MARK + identity.commit if identity.commit else ""
        if known and known.version.startswith(place):
            if known.size != self.size:
                raise stale(self.name, "the object was replaced since it was indexed (new size)")
            tag, _, server = known.version.removeprefix(place).partition("\n")
            if tag and tag == self.tag:
                return known._replace(version=version) if repins and identity.commit else known
            if identity.commit:
                raise stale(self.name, "a commit has changed the file since it was indexed")
            is_mirror = server and server != version.partition("\n")[2]
            if tag != self.tag and not (
                identity.tag_is_time or is_mirror or self._remote.is_one_of_several(self.tag)
            ):
                raise stale(self.name, "the object was replaced since it was indexed (new ETag)")
        return Stamp(
            self.size,
            identity.mtime * 10**9,
            version,
            self._fingerprint() if self._is_sampled or not self.tag else b"",
        )

    def _fingerprint(self) -> bytes:
        def fetch(offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
            ranges = [(at, at + size) for at, size in zip(offsets, sizes, strict=True) if size]
            return self._remote.fetch(ranges)

        cache, key = Cache(), f"fingerprint {self._remote.key}"
        digest = cache.get(key) if self.tag else None
        if digest is None:
            digest = fingerprint(partial(self._by_range, fetch), self.size)
            cache.put({key: digest})
        return digest


def _digest(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()[:8]


class RemoteFolder(Folder):
    """A prefix in a store. Its stamp is only of its files' names, and readers do not check it."""

    is_remote = True

    def __init__(self, location: str, access: Access, known: Stamp | None) -> None:
        self.name, self._access = location, access
        if known and not access.follows_branches:
            self.stamp = known
        else:
            digest = hashlib.sha256(to_bytes("\0".join(self.paths()))).digest()[:16]
            self.stamp = Stamp(0, 0, "", digest)

    def paths(self) -> list[str]:
        return self._paths

    def read_file(self, path: str) -> bytes | None:
        with suppress(MissingShardError):
            file = RemoteFile(join(self.name, f"./{path}"), self._access, None, is_sampled=False)
            return file.read(0, file.size) if file.size else b""
        return None

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(list_files(self.name, self._access))
