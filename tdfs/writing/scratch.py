"""Where the rows of a `.tdz` wait until the last has come."""

import os
import tempfile
from array import array
from collections.abc import Iterator

import numpy as np

CHUNK = 1 << 20
_MOST_IN_MEMORY = 256 << 20
_LEAST_WORTH_HOLDING = 64 << 10


class Scratch:
    """Numbered cells of bytes, in a temporary file.

    Passing through the file is a third of the cost of writing a dense batch, so the first of
    their cells are held in memory instead.
    """

    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._bounds = array("q", [0])  # of each cell in the file
        self._held: dict[int, memoryview] = {}
        self._room = _MOST_IN_MEMORY

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def append(self, data: bytes | memoryview, *, may_hold: bool) -> None:
        if may_hold and _LEAST_WORTH_HOLDING <= len(data) <= self._room:
            # NumPy asks for huge pages, which makes the copy several times as fast.
            self._held[len(self)] = np.frombuffer(data, np.uint8).copy().data
            self._room -= len(data)
            data = b""
        self._bounds.append(self._bounds[-1] + self._file.write(data))

    def keep_first(self, cells: int) -> None:
        """Forget the others. Only reading may follow."""
        del self._bounds[cells + 1 :]

    def flush(self) -> None:
        self._file.flush()

    def read(self, cell: int, part: int = 0, parts: int = 1) -> Iterator[bytes | memoryview]:
        """A cell, or one of its equal parts, in chunks."""
        held = self._held.get(cell)
        first, last = (0, len(held)) if held else self._bounds[cell : cell + 2]
        size = (last - first) // parts
        start, end = first + size * part, first + size * (part + 1)
        while start < end:
            most = min(end - start, CHUNK)
            chunk = held[start:][:most] if held else os.pread(self._file.fileno(), most, start)
            if not chunk:
                raise OSError("the scratch file was cut short")
            start += len(chunk)
            yield chunk

    def close(self) -> None:
        self._held.clear()
        self._file.close()
