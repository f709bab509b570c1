"""Writing a `.tar` or a `.tar.zst`."""

import tarfile
from collections.abc import Callable
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from tdfs.writing.errors import ClashError
from tdfs.writing.members import members_of
from tdfs.writing.seekable import SeekableWriter
from tdfs.writing.target import Settings, Target
from tdfs.writing.values import Sample

_END = bytes(2 * tarfile.BLOCKSIZE)
_MTIME = 315_532_800  # 1980, as in a zip. A fixed time makes equal samples give equal shards.


class TarSample(NamedTuple):
    key: str
    blocks: dict[str, tuple[bytes, bytes, bytes]]  # header, data and padding, by field
    size: int


class TarTarget(Target[TarSample]):
    def __init__(self, file: BinaryIO, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self._write: Callable[[bytes], object] = file.write
        self._fields_by_key: dict[str, frozenset[str]] = {}
        self._last_key: str | None = None

    @staticmethod
    def encode(sample: Sample, settings: Settings) -> TarSample:
        key, files = members_of(sample, settings)
        blocks = {name.lower(): _blocks(f"{key}.{name}", data) for name, data in files.items()}
        return TarSample(key, blocks, sum(sum(map(len, parts)) for parts in blocks.values()))

    def fits(self, sample: TarSample, max_bytes: int) -> bool:
        return self._file.tell() + sample.size + len(_END) <= max_bytes

    def add(self, sample: TarSample) -> None:
        for field in self._field_order(sample):
            for block in sample.blocks[field]:
                self._write(block)
        self._fields_by_key[sample.key] = _shared_set(*sample.blocks)
        self._last_key = sample.key

    def finish(self) -> None:
        self._write(_END)

    def _field_order(self, sample: TarSample) -> list[str]:
        """Readers take a repeated key for a new sample only if it starts with a repeated field."""
        earlier = self._fields_by_key.get(sample.key)
        if earlier is None:
            return list(sample.blocks)
        if sample.key == self._last_key or earlier.isdisjoint(sample.blocks):
            raise ClashError(
                "an earlier sample of the shard has this key, and readers would take the two for "
                "one. Give it another key."
            )
        self._settings.warn(
            "keys repeat within a shard. tdfs and webdataset read every sample, but `tar -x` "
            "keeps only the last file of each name"
        )
        return sorted(sample.blocks, key=lambda field: field not in earlier)


class ZstdTarTarget(TarTarget):
    def __init__(self, file: BinaryIO, settings: Settings) -> None:
        super().__init__(file, settings)
        self._frames = SeekableWriter(file)
        self._write = self._frames.write

    def fits(self, sample: TarSample, max_bytes: int) -> bool:
        more = sample.size + len(_END)
        if self._frames.largest_size(more) > max_bytes:
            self._frames.end_frame()  # compressing what is waiting may make room
        return self._frames.largest_size(more) <= max_bytes

    def finish(self) -> None:
        super().finish()
        self._frames.finish()


def _blocks(path: str, data: bytes) -> tuple[bytes, bytes, bytes]:
    member = tarfile.TarInfo(path)
    member.size, member.mtime = len(data), _MTIME
    header = member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    return header, data, bytes(-len(data) % tarfile.BLOCKSIZE)


@lru_cache(1024)
def _shared_set(*fields: str) -> frozenset[str]:
    return frozenset(fields)
