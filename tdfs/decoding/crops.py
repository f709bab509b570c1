"""The geometry of `ImageDecoder`: which box of an image to take, and how small to decode it."""

import math
from random import Random
from typing import NamedTuple, TypeAlias

Size: TypeAlias = tuple[int, int]  # height, width
Bounds: TypeAlias = tuple[float, float]

_TRIES = 10
_FACTORS = (8, 4, 2)  # by which a JPEG can be reduced cheaply as it is decoded
# Reducing is not the filter that was asked for, and moves a box's edges onto a coarser grid. These
# keep a detailed photo within 3 of 255 of one that was decoded whole.
_SPARE_RESOLUTION = 1.5  # decoded pixels along each side of a pixel of the result
_SPARE_IF_GRAINY = 2.25
_LARGEST_SHIFT = 1 / 8  # of an edge, in pixels of the result


class Stretch(NamedTuple):
    """The rows or the columns of a box."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def mirrored(self, side: int) -> "Stretch":
        return Stretch(side - self.stop, side - self.start)

    def reduced(self, factor: int) -> "Stretch":
        return Stretch(round(self.start / factor), round(self.stop / factor))


Box: TypeAlias = tuple[Stretch, Stretch]  # rows, columns


def centred_box(image: Size, lowest_ratio: float, highest_ratio: float) -> Box:
    """The largest whose width over its height is within the two."""
    height = max(1, min(image[0], round(image[1] / lowest_ratio)))
    width = max(1, min(image[1], round(image[0] * highest_ratio)))
    top, left = (image[0] - height) // 2, (image[1] - width) // 2
    return Stretch(top, top + height), Stretch(left, left + width)


def random_box(image: Size, result: Size, scale: Bounds, ratio: Bounds, chance: Random) -> Box:
    """As torchvision's RandomResizedCrop draws it, but on the grid that it will be decoded on."""
    for _ in range(_TRIES):
        area = image[0] * image[1] * chance.uniform(*scale)
        aspect = math.exp(chance.uniform(*map(math.log, ratio)))
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= image[0] and 0 < width <= image[1]:
            top = int(chance.random() * (image[0] - height + 1))
            left = int(chance.random() * (image[1] - width + 1))
            box = Stretch(top, top + height), Stretch(left, left + width)
            grid = max(_affordable_factors(box, result, _SPARE_RESOLUTION), default=1)
            return _on_grid(box[0], grid, image[0]), _on_grid(box[1], grid, image[1])
    return centred_box(image, *ratio)


def reduction(box: Box, result: Size, is_grainy: bool) -> int:
    """The largest factor by which an image can be reduced before this box of it is resized."""
    spare = _SPARE_IF_GRAINY if is_grainy else _SPARE_RESOLUTION
    for factor in _affordable_factors(box, result, spare):
        shifts = (
            abs(edge - factor * round(edge / factor)) * side / stretch.length
            for stretch, side in zip(box, result, strict=True)
            for edge in stretch
        )
        if max(shifts) <= _LARGEST_SHIFT:
            return factor
    return 1


def _affordable_factors(box: Box, result: Size, spare: float) -> list[int]:
    shrinkage = min(box[0].length / result[0], box[1].length / result[1])
    return [factor for factor in _FACTORS if factor * spare <= shrinkage]


def _on_grid(stretch: Stretch, grid: int, side: int) -> Stretch:
    start, stop = stretch.reduced(grid)
    return Stretch(start * grid, side if stretch.stop == side else min(stop * grid, side))
