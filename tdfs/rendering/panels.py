"""What is shown of a sample, as plain data, with curves as SVG paths."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer import Location
from indexer.content import Content
from indexer.errors import TdfsError, reason

Kind: TypeAlias = Literal["number", "text", "json", "tensor", "image", "audio", "video", "bytes"]

MOST_READ_BYTES = 64 << 20  # of one value
MOST_CURVES = 16
MOST_CLASSES = 32  # grey bytes no larger are a mask, which would look black
_CAPTION_WORDS = {"caption", "txt", "text", "sentence", "transcript", "prompt", "task", "title"}

_WIDTH, _HEIGHT = 1000, 100  # of a plot


class Detail(NamedTuple):
    """How much to show, at most."""

    side: int  # of an image, in pixels
    frames: int
    characters: int
    points: int  # along a curve
    panels: int
    steps: int  # of an episode
    parsed_bytes: int  # of JSON and the like, which take many times that as objects


CARD = Detail(
    side=400, frames=1, characters=400, points=100, panels=16, steps=200, parsed_bytes=256 << 10
)
PAGE = Detail(
    side=1280,
    frames=12,
    characters=100_000,
    points=600,
    panels=200,
    steps=20_000,
    parsed_bytes=4 << 20,
)
TERMINAL = Detail(
    side=8, frames=1, characters=1000, points=2, panels=200, steps=4, parsed_bytes=4 << 20
)


class Thumbnail(NamedTuple):
    """An image as a file that any browser shows."""

    data: bytes
    media_type: str
    width: int
    height: int
    step: int = 0  # of which it is a frame


class Plot(NamedTuple):
    """Curves over a common axis, as SVG paths in a box of 1000 by 100."""

    paths: list[str]
    low: float
    high: float
    end: str  # of the axis, which starts at 0


@dataclass
class Panel:
    """One value.

    Attributes:
        label: Its type and size, such as "float32 [3, 4]".
        gist: Its few values, rounded, for where there is little room.
        note: What is left out, and why.
        media_type: Set if a browser can show or play its file as it is.
        data: That file, if it is small and lies in no shard.
        file: The file that it shows, if that is only a part of its field.
        table: The names and then the rows, for a list of structs.
        is_asked_for: Whether it is a column that the samples are filtered or sorted by.
        part: The place of its field among those of the stored sample.
        item: Its place among the values of that field, which may hold several.
    """

    kind: Kind
    label: str = ""
    text: str = ""
    note: str = ""
    gist: str = ""
    error: str = ""
    thumbnails: list[Thumbnail] = field(default_factory=list)
    plot: Plot | None = None
    media_type: str = ""
    data: bytes = b""
    file: Content | None = None
    table: list[list[str]] = field(default_factory=list)
    is_asked_for: bool = False
    name: str = ""
    part: int | None = None
    item: int = 0

    @property
    def is_named_as_caption(self) -> bool:
        return not _CAPTION_WORDS.isdisjoint(re.split(r"[\W_]", self.name.lower()))


@dataclass
class Preview:
    """One sample or episode: its fields, and the columns that the index has for it.

    Attributes:
        left_out: The name of each field that there was no room for, by its `part`.
        size: Its stored bytes, where they are wanted.
    """

    number: int
    title: str
    panels: list[Panel]
    columns: list[Panel] = field(default_factory=list)
    location: Location | None = None
    note: str = ""
    error: str = ""
    left_out: dict[int, str] = field(default_factory=dict)
    size: int = 0


def explained(error: Exception) -> str:
    """Ours name their cause. Other people's may need their type to make sense."""
    if isinstance(error, TdfsError):
        return str(error)
    is_worded = isinstance(error, ValueError | OSError)
    return reason(error) if is_worded else f"{type(error).__name__}: {error}"


def plot_of(values: NDArray[Any], points: int, end: str, *, apart: bool = False) -> Plot | None:
    """A curve for each column, with gaps where it is not finite. None if it is nowhere.

    With `apart`, each lies below the one before, so that none hides another.
    """
    curves = _envelope(values.reshape(len(values), -1), points).astype(np.float64)
    finite = curves[np.isfinite(curves)]
    if not finite.size:
        return None
    low, high = float(finite.min()), float(finite.max())
    span = high / 2 - low / 2  # halves, which cannot overflow
    heights = (high / 2 - curves / 2) / span if span else np.where(curves == low, 0.5, np.nan)
    if apart:
        heights = (heights + np.arange(heights.shape[1])) / heights.shape[1]
    xs = np.linspace(0, _WIDTH, len(curves)).tolist()
    return Plot([_path(xs, ys) for ys in (heights.T * _HEIGHT).tolist()], low, high, end)


def _envelope(values: NDArray[Any], points: int) -> NDArray[Any]:
    """The least and the greatest of each stretch, so that no spike is lost."""
    if len(values) <= 2 * points:
        return values
    starts = np.arange(points) * len(values) // points
    extremes = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    return np.stack(extremes, axis=1).reshape(2 * points, -1)


def _path(xs: list[float], ys: list[float]) -> str:
    moves, is_drawing = [], False
    for x, y in zip(xs, ys, strict=True):
        if is_finite := abs(y) < np.inf:
            moves.append(f"L{x:.0f} {y:.1f}" if is_drawing else f"M{x:.0f} {y:.1f}h0")
        is_drawing = is_finite
    return "".join(moves)
