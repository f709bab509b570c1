"""What is known so far of one field or column, and which of its dimensions are kept apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.schema import Integers

Array: TypeAlias = NDArray[Any]
# The last dimensions of a value. None is one whose entries are all taken together.
Cells: TypeAlias = tuple[int | None, ...]

_VALUES_AT_ONCE = 1 << 17  # so that their float64 copies stay in the CPU's cache
_MOST_IN_A_SMALL_TENSOR = 512
_MOST_ALONG_A_DIMENSION = 4096
_MOST_COLOURS = 4


class Moments(NamedTuple):
    """A summary of some numbers for each cell of an array. NaNs and infinities are only counted.

    The mean is kept as its distance from the minimum, which is exact. So a large offset, as of
    timestamps in nanoseconds, costs no precision. Where `finite` is 0 the extremes mean nothing.
    """

    finite: Array  # how many
    low: Array
    high: Array
    rise: Array  # from `low` to the mean
    squares: Array  # the sum of the squared distances from the mean
    nans: Array
    infs: Array

    @classmethod
    def of_rows(cls, matrix: Array, is_present: Array | None = None) -> "Moments":
        """A cell for each row, of which none is empty. Entries that are not present are ignored."""
        step = max(1, _VALUES_AT_ONCE // len(matrix))
        spans = (np.s_[:, at : at + step] for at in range(0, matrix.shape[1], step))
        pieces = (
            cls._of_piece(matrix[s], None if is_present is None else is_present[s]) for s in spans
        )
        return reduce(Moments.merged, pieces)

    @classmethod
    @np.errstate(all="ignore")
    def _of_piece(cls, piece: Array, is_present: Array | None) -> "Moments":
        values: Array = piece.astype(_widest(piece.dtype), order="C")
        is_finite = np.isfinite(piece) if is_present is None else np.isfinite(piece) & is_present
        where: Array | bool = True
        if is_finite.all():
            finite = np.full(len(values), values.shape[1])
            nans = infs = np.zeros(len(values), np.int64)
            low, high = values.min(1), values.max(1)
        else:
            finite, where = is_finite.sum(1), is_finite
            counts: Array | bool = True if is_present is None else is_present
            nans, infs = (test(values).sum(1, where=counts) for test in (np.isnan, np.isinf))
            least, most = _limits(values.dtype)
            low = values.min(1, where=is_finite, initial=most)
            high = values.max(1, where=is_finite, initial=least)
        rises = _distance(low[:, None], values)
        rise = rises.sum(1, where=where) / np.maximum(finite, 1)
        rises -= rise[:, None]
        squares = np.square(rises, out=rises).sum(1, where=where)
        return cls(finite, low, high, rise, squares, nans, infs)

    @property
    @np.errstate(all="ignore")
    def mean(self) -> Array:
        return np.where(self.finite, self.low + self.rise, np.nan)

    @property
    @np.errstate(all="ignore")
    def std(self) -> Array:
        return np.asarray(np.sqrt(self.squares / self.finite))

    @property
    def extremes(self) -> tuple[Array, Array]:
        """NaN where there is no finite value."""
        if self.finite.all():
            return self.low, self.high
        return np.where(self.finite, self.low, np.nan), np.where(self.finite, self.high, np.nan)

    def reshaped(self, shape: tuple[int, ...]) -> "Moments":
        return Moments(*(part.reshape(shape) for part in self))

    def merged(self, other: "Moments") -> "Moments":
        """Cell by cell."""
        both = Moments(*map(np.array, zip(self, other, strict=True)))
        return both.pooled((0,)).reshaped(self.finite.shape)

    def overall(self) -> "Moments":
        return self.reshaped((-1,)).pooled((0,)).reshaped(())

    @np.errstate(all="ignore")
    def pooled(self, axes: tuple[int, ...]) -> "Moments":
        """With one cell along each of these axes."""

        def total(values: Array) -> Array:
            return np.asarray(values.sum(axes, keepdims=True))

        finite, has_values = total(self.finite), self.finite > 0
        least, most = _limits(self.low.dtype)
        low = self.low.min(axes, keepdims=True, where=has_values, initial=most)
        rises = np.where(self.finite, _distance(low, self.low) + self.rise, 0)
        rise = total(self.finite * rises) / np.maximum(finite, 1)
        squares = total(self.squares + self.finite * np.square(rises - rise))
        high = self.high.max(axes, keepdims=True, where=has_values, initial=least)
        return Moments(finite, low, high, rise, squares, total(self.nans), total(self.infs))


def _widest(dtype: np.dtype[Any]) -> type:
    return np.float64 if dtype.kind == "f" else np.uint64 if dtype == np.uint64 else np.int64


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    return (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _distance(low: Array, values: Array) -> Array:
    """Between integers it is taken before rounding. It fits uint64 even if int64 overflows."""
    gap: Array = values - low
    return gap if gap.dtype.kind == "f" else gap.view(np.uint64).astype(np.float64)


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
    """Each entry of a small tensor, each channel of an image, and else the last dimension."""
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
