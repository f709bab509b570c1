"""`ImageDecoder`: decoding, cropping and resizing in one step, straight into the batch."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from itertools import pairwise
from random import Random
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.nn.functional import interpolate

from indexer.decoders.base import DecodeOptions
from indexer.decoders.images import OpenImage, Orientation, orientation_of
from indexer.decoders.jpeg import decode_jpeg
from indexer.decoders.media import Decoded
from indexer.errors import TdfsWarning
from indexer.schema import Field, Integers, Kind
from tdfs.arguments import plain, positive, proportion
from tdfs.decoding.seeds import CURRENT_SEEDS, next_seeds

Pixels: TypeAlias = NDArray[np.uint8]  # [height, width, 3]
Size: TypeAlias = tuple[int, int]  # height, width
Bounds: TypeAlias = tuple[float, float]

_TRIES = 10
_FACTORS = (8, 4, 2)  # by which a JPEG can be reduced cheaply as it is decoded
# Reducing is not the filter that was asked for, and moves a box's edges onto a coarser grid. These
# keep a detailed photo within 3 of 255 of one that was decoded whole.
_SPARE_RESOLUTION = 1.5  # decoded pixels along each side of a pixel of the result
_SPARE_IF_DETAILED = 2.25
_LARGEST_SHIFT = 1 / 8  # of an edge, in pixels of the result
_DETAILED_BITS = 2  # a pixel; most large photos take fewer, and noise more even at a low quality
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_ANY_FILE = Field(("",), Kind.FILE)
_Side = TypeVar("_Side")


@dataclass(frozen=True)
class ImageDecoder:
    """For `decode=`: decodes, crops and resizes an image to uint8 RGB, channels first.

    Args:
        size: A side, `(height, width)`, or a list of such pairs, of which an image gets the one
            nearest to it in shape. By default it keeps its size.
        crop: None resizes the whole image, "center" takes the largest centred box of the shape of
            `size`, and "random" is torchvision's RandomResizedCrop.
        scale: The least and the most of an image's area that a random box covers.
        ratio: The least and the most that a random box's width is of its height. With a list of
            sizes it is relative to the shape of the one that is chosen.
        flip: Mirror half of the images from left to right, at random.
        exif: Rotate an image upright first, as its EXIF orientation says.
    """

    size: int | Sequence[int] | Sequence[Sequence[int]] | None = None
    _: KW_ONLY
    crop: Literal["center", "random"] | None = None
    scale: Bounds = SCALE
    ratio: Bounds = RATIO
    flip: bool = False
    exif: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", _checked(self.size))
        object.__setattr__(self, "scale", _bounds("scale", self.scale))
        object.__setattr__(self, "ratio", _bounds("ratio", self.ratio))
        if self.crop not in (None, "center", "random"):
            raise ValueError(f"crop must be None, 'center' or 'random', not {self.crop!r}")
        if self.crop and self.size is None:
            raise ValueError(f"crop={self.crop!r} needs a size")
        if self.crop != "random" and (self.scale, self.ratio) != (SCALE, RATIO):
            raise ValueError("scale and ratio are only for crop='random'")
        if self.scale[0] > 1 or not self.ratio[0]:
            raise ValueError("scale must start at 1 or below, and ratio above 0")
        for name in ("flip", "exif"):
            if plain(getattr(self, name)) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")

    def __call__(self, raw: bytes) -> Any:
        """One image file, for use in a function of your own."""
        seeds = next_seeds(CURRENT_SEEDS.get(), 1) if is_random(self) else None
        images = ImageBatch(self, lambda raw: OpenImage(raw, _ANY_FILE, _WarnEachTime()), 1, seeds)
        return images.finish([images.add(raw)])[0]

    def buckets(self, widths: ArrayLike, heights: ArrayLike) -> Integers:
        """For `bucket_by=`: which of the sizes each image will get, or -1 if its own is unknown."""
        across, down = np.asarray(widths, np.float64), np.asarray(heights, np.float64)
        if self.size is None:
            raise ValueError("buckets needs an ImageDecoder that has sizes")
        if across.ndim != 1 or across.shape != down.shape:
            raise ValueError("widths and heights must each have one number for each sample")
        is_known = (across > 0) & (down > 0)
        shapes = np.divide(across, down, out=np.ones(len(across)), where=is_known)
        order, bounds = _by_shape(_sizes(self))
        return np.where(is_known, np.array(order)[np.searchsorted(bounds, shapes)], -1)


def is_random(options: ImageDecoder) -> bool:
    return options.crop == "random" or bool(options.flip)


def result_size(options: ImageDecoder, image: Size) -> Size:
    if len(sizes := _sizes(options)) < 2:
        return sizes[0] if sizes else image
    order, bounds = _by_shape(sizes)
    return sizes[order[bisect_left(bounds, image[1] / image[0])]]


def cropped(options: ImageDecoder, image: "LazyImage", seed: str | None) -> NDArray[np.uint8]:
    """A view with its channels first. All rotating is left to the copy that is made of it."""
    orientation, rng = image.orientation, Random(seed or 0)
    upright = _swapped((image.height, image.width), orientation)
    size = result_size(options, upright)
    is_flipped = rng.random() < 0.5 and options.flip
    box = _as_stored(_box(options, upright, size, rng), image)
    pixels = orientation.applied(_resized(image, box, _swapped(size, orientation)))
    return pixels[..., ::-1] if is_flipped else pixels


def _box(options: ImageDecoder, image: Size, size: Size, rng: Random) -> "Box":
    shape = size[1] / size[0]
    if options.crop == "random":
        unit = shape if len(_sizes(options)) > 1 else 1
        ratio = options.ratio[0] * unit, options.ratio[1] * unit
        return random_box(image, size, options.scale, ratio, rng)
    if options.crop == "center":
        return centred_box(image, shape, shape)
    return Interval(0, image[0]), Interval(0, image[1])


def _sizes(options: ImageDecoder) -> tuple[Size, ...]:
    size: Any = options.size or ()
    return (size,) if size and isinstance(size[0], int) else size


@cache
def _by_shape(sizes: tuple[Size, ...]) -> tuple[list[int], list[float]]:
    """Their numbers from the tallest to the widest, and the shapes halfway between them."""
    shapes, order = zip(*sorted((w / h, n) for n, (h, w) in enumerate(sizes)), strict=True)
    return list(order), [math.sqrt(one * other) for one, other in pairwise(shapes)]


# Which box of an image to take, and how small to decode it


class Interval(NamedTuple):
    """The rows or the columns of a box."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def mirrored(self, side: int) -> "Interval":
        return Interval(side - self.stop, side - self.start)

    def reduced(self, factor: int) -> "Interval":
        return Interval(round(self.start / factor), round(self.stop / factor))


Box: TypeAlias = tuple[Interval, Interval]  # rows, columns


def centred_box(image: Size, lowest_ratio: float, highest_ratio: float) -> Box:
    """The largest whose width over its height is within the two."""
    height = max(1, min(image[0], round(image[1] / lowest_ratio)))
    width = max(1, min(image[1], round(image[0] * highest_ratio)))
    top, left = (image[0] - height) // 2, (image[1] - width) // 2
    return Interval(top, top + height), Interval(left, left + width)


def random_box(image: Size, result: Size, scale: Bounds, ratio: Bounds, rng: Random) -> Box:
    """As torchvision's RandomResizedCrop draws it, but on the grid that it will be decoded on."""
    for _ in range(_TRIES):
        area = image[0] * image[1] * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(*map(math.log, ratio)))
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= image[0] and 0 < width <= image[1]:
            top = int(rng.random() * (image[0] - height + 1))
            left = int(rng.random() * (image[1] - width + 1))
            box = Interval(top, top + height), Interval(left, left + width)
            grid = max(_affordable_factors(box, result, _SPARE_RESOLUTION), default=1)
            return _on_grid(box[0], grid, image[0]), _on_grid(box[1], grid, image[1])
    return centred_box(image, *ratio)


def reduction(box: Box, result: Size, is_detailed: bool) -> int:
    """The largest factor by which an image can be reduced before this box of it is resized."""
    spare = _SPARE_IF_DETAILED if is_detailed else _SPARE_RESOLUTION
    for factor in _affordable_factors(box, result, spare):
        shifts = (
            abs(edge - factor * round(edge / factor)) * side / interval.length
            for interval, side in zip(box, result, strict=True)
            for edge in interval
        )
        if max(shifts) <= _LARGEST_SHIFT:
            return factor
    return 1


def _affordable_factors(box: Box, result: Size, spare: float) -> list[int]:
    shrinkage = min(box[0].length / result[0], box[1].length / result[1])
    return [factor for factor in _FACTORS if factor * spare <= shrinkage]


def _on_grid(interval: Interval, grid: int, side: int) -> Interval:
    start, stop = interval.reduced(grid)
    return Interval(start * grid, side if interval.stop == side else min(stop * grid, side))


# Images as 8-bit RGB, of which only a box is wanted, and often at a smaller size


class LazyImage(NamedTuple):
    """An image whose size, as it is stored, is known, and whose pixels may not be decoded yet.

    `decode(factor, rows)` gives at least the first `rows` rows, and the factor that they have
    been reduced by, which is the one that was asked for or 1.
    """

    height: int
    width: int
    orientation: Orientation
    decode: Callable[[int, int], tuple[Pixels, int]]
    is_detailed: bool = False  # whether its file is so large that the finest detail must be strong

    @classmethod
    def of(cls, pixels: Pixels, orientation: Orientation = Orientation()) -> "LazyImage":  # noqa: B008
        return cls(pixels.shape[0], pixels.shape[1], orientation, lambda *_: (pixels, 1))


def _lazy_image(opened: OpenImage | Decoded, exif: bool) -> LazyImage:
    """It refuses what the image's own decoder refuses, in the same words."""
    if isinstance(opened, Decoded):
        return LazyImage.of(opened.pixels)

    def orientation() -> Orientation:
        is_wanted = exif or opened.is_turned
        return orientation_of(opened.image, opened.warn) if is_wanted else Orientation()

    if not opened.is_plain_jpeg:
        return LazyImage.of(_as_bytes(opened.shown()), orientation())

    def decode(factor: int, rows: int) -> tuple[Pixels, int]:
        return decode_jpeg(opened.raw, factor, rows) or (_as_bytes(opened.shown()), 1)

    opened.warn_of_frames()
    width, height = opened.image.size
    is_detailed = 8 * len(opened.raw) > _DETAILED_BITS * height * width
    return LazyImage(height, width, orientation(), decode, is_detailed)


def _as_bytes(channels: NDArray[Any]) -> Pixels:
    """From channels first. Only unsigned numbers of up to 16 bits say what white is."""
    if channels.dtype.name == "uint16":
        channels = channels >> 8
    elif channels.dtype != np.uint8:
        raise ValueError(
            f"an image of {channels.dtype.name} does not say what white is, so ImageDecoder cannot "
            "make it uint8. Decode it by default, which is exact, and scale it in a transform"
        )
    return channels.astype(np.uint8, copy=False).transpose(1, 2, 0)


class ImageBatch:
    """An `ImageDecoder` at work on one column, which it decodes straight into one tensor."""

    def __init__(
        self,
        options: ImageDecoder,
        open_images: Callable[[Any], Any],
        count: int,
        seeds: Sequence[str] | None,
    ) -> None:
        self._options, self._open, self._seeds, self._count = options, open_images, seeds, count
        self._batch = np.empty((0, 3, 0, 0), np.uint8)  # it takes the size of the first result
        self._rows, self._filled = iter(range(count)), 0

    def add(self, value: Any) -> Any:
        """For each stored value in order."""
        row, opened = next(self._rows), self._open(value)
        seed = self._seeds[row] if self._seeds else None
        if self._options.size is None or not isinstance(opened, OpenImage | Decoded):
            return self._tensors(opened, seed)
        result = self._cropped(opened, seed)
        if not self._filled:
            self._batch = np.empty((self._count, *result.shape), np.uint8)
        if result.shape != self._batch.shape[1:]:
            return result.copy()
        self._batch[row] = result
        self._filled += 1
        return self._batch[row]

    def finish(self, values: list[Any]) -> torch.Tensor | list[Any]:
        """From what `add` gave to the column."""
        if self._filled == len(values):
            return torch.from_numpy(self._batch)
        return [torch.from_numpy(v) if isinstance(v, np.ndarray) else v for v in values]

    def _tensors(self, opened: Any, seed: str | None) -> Any:
        if isinstance(opened, list):
            return [self._tensors(item, seed) for item in opened]
        if not isinstance(opened, OpenImage | Decoded):  # a null
            return opened
        return torch.from_numpy(self._cropped(opened, seed).copy())

    def _cropped(self, opened: OpenImage | Decoded, seed: str | None) -> NDArray[np.uint8]:
        return cropped(self._options, _lazy_image(opened, self._options.exif), seed)


def _resized(image: LazyImage, box: Box, size: Size) -> NDArray[np.uint8]:
    pixels, factor = image.decode(reduction(box, size, image.is_detailed), box[0].stop)
    part = pixels[slice(*box[0].reduced(factor)), slice(*box[1].reduced(factor))]
    if part.shape[:2] == size:
        return part.transpose(2, 0, 1)
    # Torch resizes bytes fastest with the channels last, and then on one thread. Its own copy
    # into that form would start a team of threads.
    dense = torch.from_numpy(np.require(part, requirements=("C", "W"))[None]).permute(0, 3, 1, 2)
    resized = interpolate(dense, size, mode="bilinear", antialias=True)
    return cast("NDArray[np.uint8]", resized.numpy()[0])


def _as_stored(box: Box, image: LazyImage) -> Box:
    orientation = image.orientation
    rows, columns = _swapped(box, orientation)
    return (
        rows.mirrored(image.height) if orientation.mirrors_rows else rows,
        columns.mirrored(image.width) if orientation.mirrors_columns else columns,
    )


def _swapped(pair: tuple[_Side, _Side], orientation: Orientation) -> tuple[_Side, _Side]:
    return (pair[1], pair[0]) if orientation.transposes else pair


def _checked(size: Any) -> Size | tuple[Size, ...] | None:
    if np.ndim(np.array(size, object)) == 0 or not any(map(np.ndim, size)):
        return None if size is None else _sides(size)
    sizes = tuple(dict.fromkeys(map(_sides, size)))
    if len({width / height for height, width in sizes}) < len(sizes):
        raise ValueError(f"an image gets a size by its shape, so no two may share one: {size!r}")
    return sizes


def _sides(size: Any) -> Size:
    sides = list(size) if np.ndim(size) == 1 else [size, size]
    if len(sides) != 2:
        raise ValueError(f"size must be a side or (height, width), not {size!r}")
    return positive("size", sides[0]), positive("size", sides[1])


def _bounds(name: str, pair: Any) -> Bounds:
    bounds = [proportion(name, bound) for bound in pair] if np.ndim(pair) == 1 else []
    if len(bounds) != 2 or bounds[0] > bounds[1] or not bounds[1]:
        raise ValueError(f"{name} must be (least, most), not {pair!r}")
    return bounds[0], bounds[1]


class _WarnEachTime(DecodeOptions):
    def warn(self, field: Field, message: str) -> None:
        warnings.warn(message, TdfsWarning, stacklevel=1)
