"""A tensor as text, whose length is known without reading any value.

Each line is padded with spaces to the length it would have with the widest values of the dtype.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from indexer.cached import cached_property
from indexer.content import Content
from indexer.decoders.dtypes import ITEM_SIZES, numpy_dtype, to_array

_MOST_VALUES = 128
_EDGE = 3
_VALUES_PER_LINE = 8
_FLOAT_WIDTHS = {2: 11, 4: 15, 8: 24}  # of the shortest text that gives the value back
_GAP = None


class _Line(NamedTuple):
    before: str
    elements: list[int | None]  # flat positions, or a gap
    after: str


class TensorText:
    """Raw values as text, of which none is read until the text is."""

    def __init__(self, source: Content, dtype: str, shape: tuple[int, ...]) -> None:
        self.size = _size(dtype, shape)
        self._source, self._dtype, self._shape = source, dtype, shape

    def read(self, offset: int, size: int) -> bytes:
        return self._content[offset : offset + size]

    @cached_property
    def _content(self) -> bytes:
        return render(self._dtype, self._shape, self._source.read)


@lru_cache(1024)
def _size(dtype: str, shape: tuple[int, ...]) -> int:
    return len(render(dtype, shape, lambda _, length: bytes(length)))


def render(dtype: str, shape: tuple[int, ...], read: Callable[[int, int], bytes]) -> bytes:
    lines = list(_lines(shape, _shown_indices(shape), 0, "", "")) if prod(shape) else []
    step = ITEM_SIZES[dtype]
    texts = {
        element: _format(to_array(read(element * step, step), dtype)[0], dtype)
        for line in lines
        for element in line.elements
        if element is not None
    }
    width, widest = max(map(len, texts.values()), default=0), _widest(dtype)
    rendered = [f"{dtype} {list(shape)}"]
    for before, elements, after in lines:
        cells = ["..." if element is None else texts[element].rjust(width) for element in elements]
        slack = (widest - width) * sum(element is not None for element in elements)
        rendered.append(before + " ".join(cells) + after + " " * slack)
    return "\n".join([*rendered, *([] if lines else ["[]"]), ""]).encode()


def _shown_indices(shape: tuple[int, ...]) -> list[list[int | None]]:
    """Along each dimension. Leading dimensions give up their indices first."""
    kept = [min(length, 2 * _EDGE) if prod(shape) > _MOST_VALUES else length for length in shape]
    for most in (2, 1):
        for dim in range(len(shape) - 1):
            if prod(kept) > _MOST_VALUES:
                kept[dim] = min(kept[dim], most)
    return [
        [*range(length)]
        if count == length
        else [*range(count - count // 2), _GAP, *range(length - count // 2, length)]
        for length, count in zip(shape, kept, strict=True)
    ]


def _lines(
    shape: tuple[int, ...], shown: list[list[int | None]], first: int, before: str, after: str
) -> Iterator[_Line]:
    if not shape:
        yield _Line(before, [first], after)
        return
    stride, indent = prod(shape[1:]), " " * (len(before) + 1)
    step = _VALUES_PER_LINE if len(shape) == 1 else 1
    for start in range(0, len(shown[0]), step):
        indices = shown[0][start : start + step]
        opening = indent if start else before + "["
        closing = "]" + after if start + step >= len(shown[0]) else ""
        if len(shape) == 1 or indices[0] is None:
            yield _Line(opening, [_GAP if i is None else first + i for i in indices], closing)
        else:
            yield from _lines(shape[1:], shown[1:], first + indices[0] * stride, opening, closing)


def _format(value: Any, dtype: str) -> str:
    if isinstance(value, np.complexfloating):
        imaginary = _format(value.imag, dtype)
        return f"{_format(value.real, dtype)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"
    if not isinstance(value, np.floating):
        return str(value)
    # Not `str`, which follows NumPy's print options.
    if value == 0 or not np.isfinite(value) or 1e-3 <= abs(float(value)) < 1e7:
        return np.format_float_positional(value, trim="0")
    return np.format_float_scientific(value, trim="-")


def _widest(dtype: str) -> int:
    shown = numpy_dtype(dtype)
    if shown.kind == "c":
        return 2 * _FLOAT_WIDTHS[shown.itemsize // 2] + 1
    if shown.kind == "f":
        return _FLOAT_WIDTHS[shown.itemsize]
    if shown.kind == "b":
        return len("False")
    return max(len(str(np.iinfo(shown).min)), len(str(np.iinfo(shown).max)))
