"""An archive that is a member of another, read where it lies."""

from collections.abc import Callable, Sequence

from indexer.errors import stale
from indexer.storage.extents import INDIRECT, ShardStream
from indexer.storage.stream import Origin, Stamp, fingerprint


class InnerFile(Origin):
    """A span of the outer shard, which checks every read and lends it its time and version."""

    def __init__(
        self, name: str, outer: ShardStream, start: int, size: int, known: Stamp | None = None
    ) -> None:
        self.name, self.size, self._outer, self._start = name, size, outer, start
        self.is_remote = outer.origin.is_remote
        _, mtime_ns, version, _ = outer.origin.stamp
        if known and known[:3] == (size, mtime_ns, version):
            self.stamp = known
        else:
            self.stamp = Stamp(size, mtime_ns, version, fingerprint(self.read_many, size))

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        if any(at + size > self.size for at, size in zip(offsets, sizes, strict=True)):
            raise stale(self.name, "the shard is shorter than its index says")
        return self._outer.read_many([self._start + at for at in offsets], sizes)

    def quick_reader(self) -> Callable[[memoryview, int], int]:
        if self._start >= INDIRECT:
            return super().quick_reader()
        read_into = self._outer.quick_reader()
        return lambda buffer, at: read_into(buffer[: max(0, self.size - at)], self._start + at)

    def is_warm(self, offset: int) -> bool:
        return self._outer.is_warm(self._start + offset)

    def prefetch(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        self._outer.prefetch([self._start + at for at in offsets], sizes)

    def check(self) -> None:
        self._outer.origin.check()
