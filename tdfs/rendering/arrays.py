"""Tensors as values, and by their shape as a plot, an image or frames."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, peek
from indexer.decoders.dtypes import ITEM_SIZES, numpy_dtype
from indexer.decoders.tensor_text import render
from indexer.units import counted
from tdfs.rendering.panels import MOST_CLASSES, MOST_CURVES, MOST_READ_BYTES, Detail, Panel, plot_of

FRAME_SIDE = 400

_CHANNELS = (1, 3, 4)
_SHORTEST_SIDE = 8
_SHORTEST_CURVE = 9  # fewer values are easier to read as numbers
_LONGEST_GIST = 64
_MOST_DRAWN_VALUES = 1 << 22  # for a plot or a heat map
_NPY_VERSION_1 = b"\x93NUMPY\x01\x00"
_NPY_HEADER_BYTES = 4096


@dataclass(frozen=True)
class LazyArray:
    """A tensor that is read in parts. `dtype` is torch's name, and `read` takes a flat range."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]

    @classmethod
    def of(cls, array: NDArray[Any], dtype: str = "") -> "LazyArray":
        native = array.dtype.newbyteorder("=")
        return cls(
            dtype or array.dtype.name,
            array.shape,
            lambda start, stop: array.flat[start:stop].astype(native, copy=False),
        )

    @classmethod
    def of_npy(cls, file: Content, dtype: str | None) -> "LazyArray | None":
        """None unless it is all there, and holds plain numbers in the usual order."""
        head = io.BytesIO(peek(file, 0, _NPY_HEADER_BYTES))
        if head.read(len(_NPY_VERSION_1)) != _NPY_VERSION_1:
            return None
        try:
            shape, is_fortran, stored = np.lib.format.read_array_header_1_0(head)
        except ValueError:
            return None
        first, step = head.tell(), stored.itemsize
        is_plain = stored.name in ITEM_SIZES and stored.isnative and not is_fortran
        if not is_plain or first + prod(shape) * step > file.size:
            return None

        def read(start: int, stop: int) -> NDArray[Any]:
            return np.frombuffer(peek(file, first + start * step, (stop - start) * step), stored)

        return cls(dtype if dtype and dtype in ITEM_SIZES else stored.name, shape, read)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize

    def row(self, number: int) -> "LazyArray":
        first = number * prod(self.shape[1:])
        return LazyArray(self.dtype, self.shape[1:], lambda a, b: self.read(first + a, first + b))

    def whole(self) -> NDArray[Any]:
        return self.read(0, self.size).reshape(self.shape)


def array_panel(array: LazyArray, detail: Detail) -> Panel:
    if 0 < array.size <= _MOST_DRAWN_VALUES:  # one read, where a remote shard would take many
        array = LazyArray.of(array.whole(), array.dtype)
    if not array.shape:
        return Panel("number", array.dtype, _as_text(array))
    panel = Panel("tensor", f"{array.dtype} {list(array.shape)}", _as_text(array))
    if array.size and not array.dtype.startswith("complex"):
        panel.note = about_values(array.whole()) if array.size <= _MOST_DRAWN_VALUES else ""
        if array.size < _SHORTEST_CURVE or array.size == array.shape[0] <= _LONGEST_GIST:
            values = array.whole().ravel().tolist()
            panel.gist = ", ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in values)
        _draw(panel, replace(array, shape=_without_leading_ones(array.shape)), detail)
    return panel


def is_image(shape: tuple[int, ...]) -> bool:
    if len(shape) != 3:
        return False
    first, middle, last = shape
    pairs = (first, last), (last, first)
    return any(a in _CHANNELS and min(middle, b) >= _SHORTEST_SIDE for a, b in pairs)


def spread(length: int, count: int) -> list[int]:
    """At most `count` places at even distances, from the first to the last."""
    return [int(at) for at in np.linspace(0, length - 1, min(length, count)).round()]


def _as_text(array: LazyArray) -> str:
    shown = numpy_dtype(array.dtype)

    def read(offset: int, size: int) -> bytes:
        return array.read(offset // shown.itemsize, (offset + size) // shown.itemsize).tobytes()

    _, *lines = render(shown.name, array.shape, read).decode().splitlines()
    return "\n".join(map(str.rstrip, lines))


def about_values(values: NDArray[Any], subject: str = "It") -> str:
    if values.dtype.kind != "f":
        return ""
    counts = {"NaN": np.isnan(values).sum(), "infinite value": np.isinf(values).sum()}
    found = [counted(int(count), noun) for noun, count in counts.items() if count]
    return f"{subject} has {' and '.join(found)}." if found else ""


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while len(shape) > 1 and shape[0] == 1 and not is_image(shape):
        shape = shape[1:]
    return shape


def _draw(panel: Panel, array: LazyArray, detail: Detail) -> None:
    length, *rest = shape = array.shape
    is_rgb = array.dtype == "uint8" and len(shape) == 3 and length == 3  # however small
    if is_rgb or (is_image(shape) and length != 4):  # four are more often frames than RGBA
        _add_images(panel, {0: array}, detail.side)
    elif is_image(shape[1:]) or (len(rest) == 2 and min(rest) >= _SHORTEST_SIDE):
        frames = {step: array.row(step) for step in spread(length, detail.frames)}
        _add_images(panel, frames, min(detail.side, FRAME_SIDE))
    elif length >= _SHORTEST_CURVE and prod(rest) <= min(MOST_CURVES, length - 1):
        values = _first_rows(panel, array)
        panel.plot = plot_of(values, detail.points, f"{len(values) - 1:,}")
    elif len(shape) == 2 and length < _SHORTEST_SIDE < rest[0]:  # such as audio, channels first
        channels = [_first_rows(panel, array.row(row), length) for row in range(length)]
        panel.plot = plot_of(np.stack(channels, 1), detail.points, f"{len(channels[0]) - 1:,}")
    elif len(shape) == 2 and min(shape) >= _SHORTEST_SIDE and rest[0] <= _MOST_DRAWN_VALUES:
        _add_images(panel, {0: LazyArray.of(_first_rows(panel, array))}, detail.side)


def _first_rows(panel: Panel, array: LazyArray, sharers: int = 1) -> NDArray[Any]:
    length, *rest = array.shape
    rows = min(length, _MOST_DRAWN_VALUES // sharers // prod(rest))
    values = replace(array, shape=(rows, *rest)).whole()
    if rows < length:
        _add_note(panel, f"The first {rows:,} of {length:,} are drawn.")
        _add_note(panel, about_values(values, "That part"))
    return values


def _add_images(panel: Panel, arrays: dict[int, LazyArray], side: int) -> None:
    """All are drawn on one scale, so that frames can be compared."""
    from tdfs.rendering.images import extremes_of, from_array, thumbnail_of  # loads Pillow

    if any(array.nbytes > MOST_READ_BYTES for array in arrays.values()):
        _add_note(panel, "It is too large to draw.")
        return
    first = _channels_last(arrays[0])
    low, high = extremes_of(_channels_last(array) for array in arrays.values())
    is_grey = first.shape[2:] in ((), (1,)) or (not low and (first == first[..., :1]).all())
    is_mask = is_grey and 0 < high <= MOST_CLASSES
    extremes = (low, high) if first.dtype != np.uint8 or is_mask else None
    if extremes:
        _add_note(
            panel, f"Every value is {low:g}." if low == high else f"Drawn from {low:g} to {high:g}."
        )
    if first.shape[2:] == (4,):
        _add_note(panel, "Its fourth channel is not drawn.")
    panel.thumbnails = [
        thumbnail_of(from_array(_channels_last(array), side, extremes), side)._replace(step=step)
        for step, array in arrays.items()
    ]


def _channels_last(array: LazyArray) -> NDArray[Any]:
    values = array.whole()
    return values.transpose(1, 2, 0) if values.ndim == 3 and len(values) in _CHANNELS else values


def _add_note(panel: Panel, note: str) -> None:
    if note not in panel.note:
        panel.note = f"{panel.note} {note}".strip()
