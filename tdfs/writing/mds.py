"""Writing a `.mds` or a `.mds.zst`.

A shard starts with the offsets of all its rows, so they wait in a scratch file until the last.
"""

import os
import shutil
import tempfile
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO, ClassVar, Self

import numpy as np

from tdfs.writing.mds_rows import (
    MAX_SHARD_BYTES,
    Columns,
    MdsRow,
    description,
    header_bytes,
    mds_row,
)
from tdfs.writing.seekable import SeekableWriter, cut
from tdfs.writing.target import RefusedSampleError, Sample, Settings, Target

_READ_ALIKE = {"jpeg": "png", "list[jpeg]": "list[png]"}
_WRITTEN_AS = {"int64": "int", "str_int": "int", "str_float": "float64", "pil": "png"}
_SAME_COLUMNS = (
    "In MDS all samples have the same fields, of the same kinds; a tar or a .tdz lets them differ."
)


class MdsTarget(Target[MdsRow]):
    most_bytes = MAX_SHARD_BYTES
    _compression: ClassVar[str | None] = None

    def __init__(self, file: BinaryIO, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self._scratch = tempfile.TemporaryFile(dir=os.path.dirname(file.name))  # noqa: SIM115
        self._write: Callable[[bytes], object] = self._scratch.write
        self._bounds = array("q", [0])  # of the rows, from the start of the first
        self._columns: Columns = ()  # those of the first sample of the series

    def follow(self, previous: Self) -> None:
        self._columns = previous._columns

    @staticmethod
    def encode(sample: Sample, settings: Settings) -> MdsRow:
        return mds_row(sample, settings)

    def fits(self, sample: MdsRow, max_bytes: int) -> bool:
        # Checked here too, so that no shard ends for a refused sample.
        self._require_columns(sample.columns, self._columns)
        size = self._size_with(sample.columns, 1, sample.size)
        return size <= self.most_bytes and self._file_fits(sample, size, max_bytes)

    def add(self, sample: MdsRow) -> None:
        self._require_columns(sample.columns, self._columns)
        self._require_room(sample.columns, 1, sample.size)
        for part in sample.parts:
            self._write(part)
        self._bounds.append(self._bounds[-1] + sample.size)
        self._columns = self._columns or sample.columns

    def check(self, batch: Sequence[MdsRow]) -> None:
        size = 0
        for row, sample in enumerate(batch):
            size += sample.size
            try:
                self._require_columns(sample.columns, self._columns or batch[0].columns)
                if self._settings.is_one_shard:
                    self._require_room(sample.columns, row + 1, size)
            except RefusedSampleError as error:
                error.row = row
                raise

    def mark(self) -> Callable[[], None]:
        bounds, cut_scratch = len(self._bounds), self._mark_scratch()

        def take_back() -> None:
            cut_scratch()
            del self._bounds[bounds:]

        return take_back

    def finish(self) -> None:
        self._file.write(self._header())
        self._scratch.seek(0)
        shutil.copyfileobj(self._scratch, self._file, 1 << 20)

    def close(self) -> None:
        self._scratch.close()

    def _file_fits(self, sample: MdsRow, plain_size: int, max_bytes: int) -> bool:
        return plain_size <= max_bytes

    def _mark_scratch(self) -> Callable[[], None]:
        return partial(cut, self._scratch, self._scratch.tell())

    def _size_with(self, columns: Columns, rows: int, size: int) -> int:
        """Of the shard before compression, with more rows that have this size together."""
        header = header_bytes(self._columns or columns, len(self._bounds) - 1 + rows)
        return header + self._bounds[-1] + size

    def _require_columns(self, columns: Columns, first: Columns) -> None:
        if columns != first:
            _require_alike(columns, first, "the first sample")
            earlier = self._settings.earlier_columns
            _require_alike(_as_written(columns), _as_written(earlier), "the shard before")

    def _require_room(self, columns: Columns, rows: int, size: int) -> None:
        if self._size_with(columns, rows, size) > self.most_bytes:
            remedy = (
                "Put a number in the name, such as %05d."
                if self._settings.is_one_shard
                else "Keep shorter runs together, or write a tar."
            )
            raise RefusedSampleError("an MDS shard cannot reach 4 GiB", remedy=remedy)

    def _header(self) -> bytes:
        described, rows = description(self._columns, self._compression), len(self._bounds) - 1
        offsets = np.array(self._bounds) + 4 * (rows + 2) + len(described)
        return b"".join([rows.to_bytes(4, "little"), offsets.astype("<u4").tobytes(), described])


class ZstdMdsTarget(MdsTarget):
    """In frames, which streaming inflates all at once and tdfs as it needs them."""

    _compression = "zstd"

    def __init__(self, file: BinaryIO, settings: Settings) -> None:
        super().__init__(file, settings)
        self._frames = SeekableWriter(self._scratch)
        self._write = self._frames.write

    def finish(self) -> None:
        whole = SeekableWriter(self._file)
        whole.write(self._header())
        whole.append(self._frames)
        whole.finish()

    def _file_fits(self, sample: MdsRow, plain_size: int, max_bytes: int) -> bool:
        return self._frames.has_room(plain_size - self._bounds[-1], max_bytes)

    def _mark_scratch(self) -> Callable[[], None]:
        return self._frames.mark()


def _require_alike(columns: Columns, earlier: Columns, model: str) -> None:
    """Shards could each have their own columns, but no loader could batch their samples."""
    if columns == earlier or not earlier:
        return
    here, before = dict(columns), dict(earlier)
    for name in sorted(here | before):
        if name not in here and _has_entries(name, here):
            cause = f"it holds more than JSON, so each entry is a column, but it is one in {model}"
        elif name not in before and _has_entries(name, before):
            cause = f"it is one column, but each of its entries is a column in {model}"
        elif name not in here:
            cause = f"it is missing or null, but {model} has it"
        elif name not in before:
            cause = f"{model} lacks it"
        elif _read_as(here[name]) != _read_as(before[name]):
            cause = f"it is stored as {here[name]}, but as {before[name]} in {model}"
        else:
            continue
        raise RefusedSampleError(cause, field=name, remedy=_SAME_COLUMNS)


def _as_written(columns: Columns) -> Columns:
    """With the encodings that tdfs gives to the values of those that only streaming writes."""
    return tuple(
        (name, "ndarray" if kind.startswith("ndarray:") else _WRITTEN_AS.get(kind, kind))
        for name, kind in columns
    )


def _has_entries(name: str, columns: dict[str, str]) -> bool:
    return any(other.startswith(f"{name}.") for other in columns)


def _read_as(encoding: str) -> str:
    return _READ_ALIKE.get(encoding, encoding)
