"""A remote object as aligned blocks in the disk cache, so that any later batch finds them."""

from collections.abc import Iterator, Sequence

from indexer.storage.cache import Cache
from indexer.storage.remote.object import RemoteObject

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16 << 10, 64 << 10
_LARGEST_REQUEST = 8 << 20
_WIDEST_GAP = 2  # blocks that are fetched unasked to save a request


class Blocks:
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
