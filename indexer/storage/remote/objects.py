"""One version of an object in a store, and its blocks in the disk cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from indexer.errors import RemoteError
from indexer.storage.cache import Cache
from indexer.storage.locations import Access
from indexer.storage.remote.store import Identity, Range, Store, replaced, store_for
from indexer.storage.stream import fingerprint

_DOWNLOAD_STEP = 8 << 20
_TRIES_FOR_ONE_MIRROR = 48  # a load balancer cannot be told which to ask
_MOST_REJECTED_REPLIES = 8
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16 << 10, 64 << 10
_LARGE_READ = 32 << 10
_ADJACENT = 4 << 10  # between ranges that are one read, as a sample's members in a tar are
_LARGEST_REQUEST = 8 << 20
_WIDEST_GAP = 2  # blocks that are fetched unasked to save a request


class _UnreachedError(Exception):
    """No reply came with the tag that was wanted."""


class RemoteObject:
    """One version of an object. It raises `StaleShardError` rather than give bytes of another.

    Another tag means another version, unless the URL is seen to have several servers with a tag
    each. Such a mirror is trusted once its own sampled blocks are the same.
    """

    def __init__(self, location: str, access: Access, indexed: Identity | None = None) -> None:
        self._location, url = location, access.url(location)
        self._connect = partial(store_for, url, access.options)
        self._client = os.getpid(), self._connect()
        self._url, self.identity = self._store.find(url, access, indexed)
        self.key = f"{location!r} {self.identity.size} {self.identity.tag!r}"
        self.fingerprint: bytes | None = None  # set by whoever learns it first
        self._tags = {self.identity.tag, ""}

    def fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        """None of them is empty. A server may send the start of a range, and is asked for more."""
        pieces: list[list[bytes]] = [[] for _ in ranges]
        missing, rejected = dict(enumerate(ranges)), 0
        while missing:
            replies = self._store.fetch(self._url, list(missing.values()), self.identity.size)
            trusted = {found for found in {found for _, found in replies} if self._is_same(found)}
            rejected = 0 if trusted else rejected + 1
            if rejected == _MOST_REJECTED_REPLIES:
                raise RemoteError("the server's ETag keeps changing", shard=self._location)
            for (at, (start, end)), (data, found) in zip(
                list(missing.items()), replies, strict=True
            ):
                if found in trusted:
                    pieces[at].append(data)
                    missing[at] = start + len(data), end
            missing = {at: (start, end) for at, (start, end) in missing.items() if start < end}
        return [b"".join(parts) for parts in pieces]

    def download(self) -> Iterator[bytes]:
        size = self.identity.size
        return self._store.stream(self._url, self.identity) or (
            self.fetch([(start, min(start + _DOWNLOAD_STEP, size))])[0]
            for start in range(0, size, _DOWNLOAD_STEP)
        )

    def is_one_of_several(self, tag: str) -> bool:
        """Whether the URL also answers with other tags. A replaced object has only its new one."""
        return bool(self._store.tags_served(self._url) - {tag, ""})

    def _is_same(self, found: Identity) -> bool:
        """False for a reply that cannot be checked, because no other has its tag."""
        if found.tag in self._tags or not self.identity.tag:
            return True
        if found.server == self.identity.server and not self.is_one_of_several(found.tag):
            raise replaced(self._location)
        with suppress(_UnreachedError):
            sampled = self._sample(found.tag)
            self.fingerprint = self.fingerprint or self._sample(self.identity.tag)
            if sampled != self.fingerprint:
                raise replaced(self._location)
            self._tags.add(found.tag)
        return found.tag in self._tags

    def _sample(self, tag: str) -> bytes:
        def read(offset: int, size: int) -> bytes:
            data, misses = b"", 0
            while len(data) < size:
                wanted = offset + len(data), offset + size
                ((more, found),) = self._store.fetch(self._url, [wanted], self.identity.size)
                data, misses = (data + more, 0) if found.tag == tag else (data, misses + 1)
                if misses == _TRIES_FOR_ONE_MIRROR:
                    raise _UnreachedError
            return data

        return fingerprint(lambda at, sizes: list(map(read, at, sizes)), self.identity.size)

    @property
    def _store(self) -> Store:
        if self._client[0] != os.getpid():
            self._client = os.getpid(), self._connect()
        return self._client[1]


class _Run(NamedTuple):
    """Bytes to fetch."""

    start: int
    end: int
    is_for_large_read: bool


class Blocks:
    """Each block is fetched once, and then kept in the cache.

    A small read takes whole blocks, which later reads of its neighbours will find. A large one
    would mostly waste that, so it takes only the start or the end of the blocks at its edges.
    """

    def __init__(self, remote: RemoteObject, fingerprint: bytes) -> None:
        self._remote, self._cache = remote, Cache()
        self._size = remote.identity.size
        self._block = min(
            max(1 << (self._size >> 11).bit_length(), _SMALLEST_BLOCK), _LARGEST_BLOCK
        )
        self._prefix = f"block {remote.key} {fingerprint.hex()} "
        self._most_ahead = min(_LARGEST_REQUEST, self._cache.limit // 8)
        self._in_order, self._ahead = (0, -1), 0  # what reads in order have fetched so far

    def read_many(
        self, offsets: Sequence[int], sizes: Sequence[int], *, keep: bool = True
    ) -> list[bytes]:
        held: dict[Range, bytes | None] = {}

        def load(entry: Range) -> bool:
            if entry not in held:
                held[entry] = self._cache.get(self._key(entry))
            return held[entry] is not None

        def take(piece: Range) -> bytes:
            entry = self._entry_with(piece, load)
            return (held[entry] or b"")[piece[0] - entry[0] : piece[1] - entry[0]] if entry else b""

        ranges = [(at, at + size) for at, size in zip(offsets, sizes, strict=True)]
        found = [list(map(take, self._by_block(*span))) for span in ranges]
        if not all(map(all, found)):
            runs = self._missing(ranges, load)
            held |= self._fetch(self._with_read_ahead(runs) if keep else runs, keep)
            found = [list(map(take, self._by_block(*span))) for span in ranges]
        return list(map(b"".join, found))

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        ranges = [(at, min(at + size, self._size)) for at, size in zip(offsets, sizes, strict=True)]
        blocks = {start // self._block for span in ranges for start, _ in self._by_block(*span)}
        if len(blocks) * self._block <= self._cache.limit // 2:  # or they would evict each other
            is_cached = cache(lambda entry: self._cache.path(self._key(entry)).exists())
            if runs := self._missing(ranges, is_cached):
                self._fetch(runs, True)

    def _key(self, entry: Range) -> str:
        number, start = divmod(entry[0], self._block)
        is_whole = not start and entry[1] in (entry[0] + self._block, self._size)
        return f"{self._prefix}{number}" + ("" if is_whole else f" {start} {entry[1]}")

    def _by_block(self, start: int, end: int) -> Iterator[Range]:
        while start < end:
            stop = min(start - start % self._block + self._block, end)
            yield start, stop
            start = stop

    def _widened(self, span: Range, step: int) -> Range:
        return span[0] - span[0] % step, min(span[1] + -span[1] % step, self._size)

    def _entry_with(self, piece: Range, is_cached: Callable[[Range], bool]) -> Range | None:
        """For a piece of one block: all of the block, or else a start or an end that has it."""
        if is_cached(block := self._widened(piece, self._block)):
            return block
        start, end = self._widened(piece, _SMALLEST_BLOCK)
        starts = [(block[0], stop) for stop in range(end, block[1], _SMALLEST_BLOCK)]
        ends = [(first, block[1]) for first in range(start, block[0], -_SMALLEST_BLOCK)]
        return next(filter(is_cached, starts + ends), None)

    def _missing(self, ranges: list[Range], is_cached: Callable[[Range], bool]) -> list[_Run]:
        wanted = [
            _Run(*self._widened(piece, _SMALLEST_BLOCK if is_large else self._block), is_large)
            for span, is_large in _marked_if_large(ranges)
            for piece in self._by_block(*span)
            if not self._entry_with(piece, is_cached)
        ]
        return list(map(self._to_an_edge, self._merged(sorted(wanted))))

    def _merged(self, wanted: list[_Run]) -> list[_Run]:
        runs = wanted[:1]
        for start, end, is_large in wanted[1:]:
            last = runs[-1]
            widest = 0 if is_large or last.is_for_large_read else _WIDEST_GAP * self._block
            is_full = start - last.start >= _LARGEST_REQUEST and not start % self._block
            if start < last.end or (start - last.end <= widest and not is_full):
                runs[-1] = _Run(last.start, max(last.end, end), is_large)
            else:
                runs.append(_Run(start, end, is_large))
        return runs

    def _to_an_edge(self, run: _Run) -> _Run:
        """The middle of a block has no entry."""
        start, end = self._widened((run.start, run.end), self._block)
        is_inside = end - start <= self._block and start < run.start and run.end < end
        return run._replace(start=start) if is_inside else run

    def _with_read_ahead(self, runs: list[_Run]) -> list[_Run]:
        """Reads that follow one another fetch more and more beyond what they need."""
        (first, reached), last = self._in_order, runs[-1]
        if len(runs) > 1 or not reached - self._block < last.start <= reached < last.end:
            first, self._ahead = last.start, 0
        elif last.is_for_large_read:  # so that stopping at any point wastes little
            self._ahead = min((last.end - first) // 4, self._most_ahead)
        else:
            self._ahead = min(4 * self._ahead or 2 * self._block, self._most_ahead)
        end = last.end + self._ahead
        end = min(max(last.end, end - end % self._block), self._size)
        self._in_order = first, end
        return [*runs[:-1], last._replace(end=end)]

    def _fetch(self, runs: list[_Run], keep: bool) -> dict[Range, bytes]:
        fetched = self._remote.fetch([(run.start, run.end) for run in runs])
        entries = {
            (start, end): data[start - run.start : end - run.start]
            for run, data in zip(runs, fetched, strict=True)
            for start, end in self._by_block(run.start, run.end)
        }
        if keep:
            self._cache.put({self._key(entry): data for entry, data in entries.items()})
        return entries


def _marked_if_large(ranges: list[Range]) -> Iterator[tuple[Range, bool]]:
    """Each range, and whether it is large or is read along with one that is."""
    ordered, first, reached = sorted(ranges), 0, 0
    for after, (_, end) in enumerate(ordered, 1):
        reached = max(reached, end)
        if after == len(ordered) or ordered[after][0] > reached + _ADJACENT:
            is_large = any(end - start >= _LARGE_READ for start, end in ordered[first:after])
            yield from ((span, is_large) for span in ordered[first:after])
            first = after
