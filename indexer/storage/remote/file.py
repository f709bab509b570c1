"""A shard behind a URL: one version of an object, read in blocks through the disk cache."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from indexer.errors import stale
from indexer.names import to_bytes
from indexer.storage.cache import Cache
from indexer.storage.inflated import InflatedOnDisk
from indexer.storage.locations import Access
from indexer.storage.remote.objects import RemoteObject
from indexer.storage.remote.store import RangeIgnoredError
from indexer.storage.stream import Origin, ReadMany, Stamp, fingerprint

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16 << 10, 64 << 10
_LARGEST_REQUEST = 8 << 20
_WIDEST_GAP = 2  # blocks that are fetched unasked to save a request

_SMALLEST_WINDOW, _FIRST_WINDOW, _LARGEST_WINDOW = 256 << 10, 8 << 20, 32 << 20


class RemoteFile(Origin):
    """Read by range, or from a whole copy in the cache if the server ignores ranges."""

    is_remote = True

    def __init__(self, location: str, access: Access, known: Stamp | None) -> None:
        self.name = location
        self._remote = RemoteObject(location, access, known)
        self.size, self._tag, *_ = self._remote.identity
        self._window = 0, b""
        self._whole: InflatedOnDisk | None = None
        self._whole_key = f"download {self._remote.key}"
        with suppress(OSError):
            copy = Cache().path(self._whole_key)
            if not known and not self._tag:
                copy.unlink()  # nothing says that it is still the same
            elif copy.exists():
                self._use_whole()
        self.stamp = self._inspect(known)
        self._remote.fingerprint = self.stamp.fingerprint
        self._blocks = _Blocks(self._remote, self.stamp.fingerprint)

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

    def _use_whole(self) -> InflatedOnDisk:
        self._whole = InflatedOnDisk(self.name, self.size, self._remote.download, self._whole_key)
        return self._whole

    def _inspect(self, known: Stamp | None) -> Stamp:
        # A copy elsewhere has a tag of its own, so tags are compared only at one place.
        identity, place = self._remote.identity, _digest(self.name) + " "
        version = place + self._tag + (f"\n{_digest(identity.server)}" if identity.server else "")
        if known and known.version.startswith(place):
            if known.size != self.size:
                raise stale(self.name, "the object was replaced since it was indexed (new size)")
            tag, _, server = known.version.removeprefix(place).partition("\n")
            if tag and tag in (self._tag, identity.former_tag):
                return known
            is_mirror = server and server != version.partition("\n")[2]
            if tag != self._tag and not (
                identity.tag_is_time or is_mirror or self._remote.is_one_of_several(self._tag)
            ):
                raise stale(self.name, "the object was replaced since it was indexed (new ETag)")
        return Stamp(self.size, identity.mtime * 10**9, version, self._fingerprint())

    def _fingerprint(self) -> bytes:
        def fetch(offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
            ranges = [(at, at + size) for at, size in zip(offsets, sizes, strict=True) if size]
            return self._remote.fetch(ranges)

        cache, key = Cache(), f"fingerprint {self._remote.key}"
        digest = cache.get(key) if self._tag else None
        if digest is None:
            digest = fingerprint(partial(self._by_range, fetch), self.size)
            cache.put({key: digest})
        return digest


def _digest(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()[:8]


class _Blocks:
    """An object as blocks of one size, each fetched once and then kept in the cache."""

    def __init__(self, remote: RemoteObject, fingerprint: bytes) -> None:
        self._remote, self._cache = remote, Cache()
        self._size = remote.identity.size
        self._block = min(
            max(1 << (self._size >> 11).bit_length(), _SMALLEST_BLOCK), _LARGEST_BLOCK
        )
        self._prefix = f"block {remote.key} {fingerprint.hex()} "
        self._most_ahead = min(_LARGEST_REQUEST, self._cache.limit // 8) // self._block
        self._next_in_order, self._ahead = -1, 0

    def read_many(
        self, offsets: Sequence[int], sizes: Sequence[int], *, keep: bool = True
    ) -> list[bytes]:
        ranges = list(zip(offsets, sizes, strict=True))
        blocks = {n: self._cache.get(self._key(n)) or b"" for n in self._covering(ranges)}
        missing = [number for number, block in blocks.items() if not block]
        blocks |= self._fetch(self._with_read_ahead(missing) if keep else missing, keep)
        pieces = []
        for offset, size in ranges:
            whole = b"".join(blocks[number] for number in self._covering([(offset, size)]))
            pieces.append(whole[offset % self._block : offset % self._block + size])
        return pieces

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        wanted = self._covering(list(zip(offsets, sizes, strict=True)))
        if len(wanted) * self._block <= self._cache.limit // 2:  # or they would evict each other
            self._fetch([n for n in wanted if not self._cache.path(self._key(n)).exists()], True)

    def _key(self, number: int) -> str:
        return self._prefix + str(number)

    def _covering(self, ranges: list[tuple[int, int]]) -> list[int]:
        spans = (
            range(offset // self._block, -(-min(offset + size, self._size) // self._block))
            for offset, size in ranges
            if size
        )
        return sorted(set().union(*spans))

    def _with_read_ahead(self, missing: list[int]) -> list[int]:
        """Reads that follow one another fetch more and more beyond what they need."""
        if not missing:
            return missing
        is_in_order = missing[0] == self._next_in_order and missing[-1] < missing[0] + len(missing)
        self._ahead = min(4 * self._ahead or 2, self._most_ahead) if is_in_order else 0
        self._next_in_order = min(missing[-1] + 1 + self._ahead, -(-self._size // self._block))
        return [*missing, *range(missing[-1] + 1, self._next_in_order)]

    def _fetch(self, numbers: list[int], keep: bool) -> dict[int, bytes]:
        runs, step = list(self._merged(numbers)), self._block
        fetched = self._remote.fetch(
            [(r.start * step, min(r.stop * step, self._size)) for r in runs]
        )
        blocks = {
            number: data[at * step : (at + 1) * step]
            for run, data in zip(runs, fetched, strict=True)
            for at, number in enumerate(run)
        }
        if keep:
            self._cache.put({self._key(number): block for number, block in blocks.items()})
        return blocks

    def _merged(self, numbers: list[int]) -> Iterator[range]:
        run = range(0)
        for number in numbers:
            is_close = run and number - run.stop <= _WIDEST_GAP
            if is_close and (number - run.start) * self._block < _LARGEST_REQUEST:
                run = range(run.start, number + 1)
            else:
                yield from filter(None, [run])
                run = range(number, number + 1)
        yield from filter(None, [run])
