"""What is known so far of one field or column, and which of its dimensions are kept apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from indexer import Integers
from tdfs.stats.moments import Array, Moments

# The last dimensions of a value. None is one whose entries are all taken together.
Cells: TypeAlias = tuple[int | None, ...]

_MOST_IN_A_SMALL_TENSOR = 512
_MOST_ALONG_A_DIMENSION = 4096
_MOST_COLOURS = 4


class Block(NamedTuple):
    """Values of one field that have one shape, with a row for each."""

    numbers: Integers  # of their samples, in the view
    values: Array
    time_dims: int = 0  # how many of a value's first dimensions count steps
    is_present: Array | None = None  # for each of `values`, unless all are


@dataclass
class Tally:
    """The running summary of a field or a column."""

    moments: Moments
    cells: Cells
    float_type: np.dtype[np.floating]  # the narrowest that holds every value of its dtypes
    samples: int
    first_nan: int | None
    first_inf: int | None

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "Tally":
        """A sample may have rows in several of the blocks."""
        tally, *others = map(cls._of_block, blocks)
        for other in others:
            tally.add(other)
        tally.samples = len(np.unique(np.concatenate([block.numbers for block in blocks])))
        return tally

    @classmethod
    def _of_block(cls, block: Block) -> "Tally":
        numbers, values, time_dims, is_present = block
        cells = _cells_of(values.shape[1 + time_dims :], values.dtype)
        kept = [axis for axis in range(-len(cells), 0) if cells[axis]]

        def by_cell(array: Array) -> Array:
            return np.moveaxis(array, kept, range(len(kept))).reshape(prod(_shape(cells)), -1)

        counted = None if is_present is None else by_cell(is_present)
        moments = Moments.of_rows(by_cell(values), counted).reshaped(_shape(cells))

        def first(is_found: Array) -> int:
            return int(numbers[is_found.reshape(len(numbers), -1).any(1)].min())

        return cls(
            moments,
            cells,
            np.result_type(values.dtype, np.float32),
            len(numbers),
            first(np.isnan(values)) if moments.nans.any() else None,
            first(np.isinf(values)) if moments.infs.any() else None,
        )

    def add(self, other: "Tally") -> None:
        """A dimension in which the two differ is pooled from now on."""
        pairs = zip(reversed(self.cells), reversed(other.cells), strict=False)
        cells = _trimmed([mine if mine == theirs else None for mine, theirs in pairs][::-1])
        self.moments, self.cells = self._in(cells).merged(other._in(cells)), cells
        self.float_type = np.result_type(self.float_type, other.float_type)
        self.samples += other.samples
        self.first_nan = _earlier(self.first_nan, other.first_nan)
        self.first_inf = _earlier(self.first_inf, other.first_inf)

    def _in(self, cells: Cells) -> Moments:
        if cells == self.cells:
            return self.moments
        axes = (a for a in range(-len(self.cells), 0) if a < -len(cells) or not cells[a])
        return self.moments.pooled(tuple(axes)).reshaped(_shape(cells))


def _cells_of(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Cells:
    """Each entry of a small tensor, each channel of a picture, and else the last dimension."""
    has_pixels = dtype == np.uint8
    if prod(shape) <= _MOST_IN_A_SMALL_TENSOR and not (has_pixels and len(shape) >= 3):
        return shape
    if len(shape) == 2 and has_pixels:
        return ()
    has_channels_first = len(shape) >= 3 and shape[-3] <= max(shape[-1], _MOST_COLOURS)
    cells = (shape[-3], None, None) if has_channels_first else (shape[-1],)
    return cells if prod(_shape(cells)) <= _MOST_ALONG_A_DIMENSION else ()


def _trimmed(cells: list[int | None]) -> Cells:
    return tuple(cells[next((at for at, size in enumerate(cells) if size), len(cells)) :])


def _shape(cells: Cells) -> tuple[int, ...]:
    return tuple(size or 1 for size in cells)


def _earlier(first: int | None, second: int | None) -> int | None:
    return min((number for number in (first, second) if number is not None), default=None)
