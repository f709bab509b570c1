"""Choosing how to show a Python value, or a file of unknown kind."""

import codecs
import json
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import islice
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np

from indexer.content import Content, InMemory, peek
from indexer.decoders.dtypes import ITEM_SIZES
from indexer.decoders.signatures import extension_by_content
from indexer.decoders.stored_value import StoredValue
from indexer.extras import MissingExtraError
from indexer.schema import Field, Kind
from indexer.units import counted, format_size
from tdfs.rendering.arrays import LazyArray, array_panel
from tdfs.rendering.panels import Detail, Panel, explained, plot_of

_HEAD_BYTES = 256
_MOST_EMBEDDED_BYTES = 2 << 20
_SEARCHED_ITEMS, _SEARCHED_DEPTH = 32, 4
_LARGEST_ARRAY_IN_JSON = 16  # numbers, such as a box in a struct in a list
_JSON_TYPES = (str, int, float, list, tuple, dict, type(None))
_MOST_ROWS, _MOST_CELLS, _LONGEST_CELL = 500, 24, 200

# By extension. Browsers play none of those that have no type.
_AUDIO_TYPES = {
    "wav": "audio/wav",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    **dict.fromkeys(["ogg", "oga", "opus"], "audio/ogg"),
    **dict.fromkeys(["aif", "aiff", "au", "caf", "w64", "sph"], ""),
}
MEDIA_TYPES = _AUDIO_TYPES | {
    "m4a": "audio/mp4",
    "aac": "audio/aac",
    **dict.fromkeys(["mp4", "m4v", "mov"], "video/mp4"),
    **dict.fromkeys(["webm", "mkv"], "video/webm"),
    "ogv": "video/ogg",
}
_MOST_DRAWN_BYTES, _MOST_DRAWN_SECONDS = 8 << 20, 120


def value_panels(name: str, value: Any, detail: Detail) -> Iterator[Panel]:
    """One, unless it is a container with arrays or files in it."""
    if isinstance(value, Mapping | list | tuple) and _holds_more_than_json(value, _SEARCHED_DEPTH):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from value_panels(f"{name}/{key}", item, detail)
    else:
        yield guarded(name, partial(_panel, value, detail))


def guarded(name: str, make: Callable[[], Panel]) -> Panel:
    """A value that cannot be shown has its error in its place."""
    try:
        panel = make()
    except Exception as error:  # noqa: BLE001  (decoders raise all kinds)
        panel = Panel("bytes", error=explained(error))
    panel.name = name
    return panel


def file_panel(file: Content, extension: str, detail: Detail) -> Panel:
    """By its first bytes, or else by its extension. HTML and SVG are text like any other."""
    head = peek(file, 0, _HEAD_BYTES)
    found = extension_by_content(InMemory(head))
    if is_image_extension(extension) or is_image_extension(found):
        from tdfs.rendering.images import image_panel  # which loads Pillow

        return image_panel(_named("image", file), detail)
    if (text := _first_text(file, detail.characters)) is not None and extension not in MEDIA_TYPES:
        panel = _text_panel(text, detail)
        panel.label = f"text, {format_size(file.size)}"
        return panel
    if (kind := found or extension) in MEDIA_TYPES:
        return _media_panel(file, kind, detail)
    rows = (head[start : start + 16].hex(" ") for start in range(0, min(len(head), 64), 16))
    return Panel(
        "bytes", f"{found.upper() if found else 'bytes'}, {format_size(file.size)}", "\n".join(rows)
    )


def is_image_extension(extension: str | None) -> bool:
    return _named(extension or "", b"").decoder.name == "image"


def _text_panel(text: str, detail: Detail) -> Panel:
    if len(text) <= detail.characters:
        return Panel("text", "text", text)
    note = f"The first {detail.characters:,} characters are shown."
    return Panel("text", "text", text[: detail.characters] + "\N{HORIZONTAL ELLIPSIS}", note)


def _named(extension: str, file: Content | bytes) -> StoredValue:
    return StoredValue(Field((extension,), Kind.FILE), file)


def _media_panel(file: Content, extension: str, detail: Detail) -> Panel:
    """Audio or video, which the browser plays from the file as it is stored."""
    media_type = MEDIA_TYPES[extension]
    label = f"{extension.upper()}, {format_size(file.size)}"
    panel = Panel("video" if media_type.startswith("video") else "audio", label)
    panel.media_type = media_type
    if not media_type:
        panel.note = "Browsers do not play this format."
    if extension in _AUDIO_TYPES and file.size <= _MOST_DRAWN_BYTES:
        with suppress(MissingExtraError):  # it plays all the same
            _add_waveform(panel, _named(extension, file), detail)
    return panel


def _add_waveform(panel: Panel, stored: StoredValue, detail: Detail) -> None:
    seconds = stored.measure("duration")
    panel.label += f", {seconds:.1f} s"
    if 0 < seconds <= _MOST_DRAWN_SECONDS:
        frames, rate = stored.decode(name="audio")
        panel.label += f", {rate:,} Hz"
        panel.plot = plot_of(frames, detail.points, f"{seconds:.1f} s", apart=True)


def _first_text(file: Content, characters: int) -> str | None:
    """More than so many characters if there are, or None if they are not UTF-8."""
    raw = peek(file, 0, 4 * characters + 4)
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(raw, final=len(raw) == file.size)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def _panel(value: Any, detail: Detail) -> Panel:
    if _is_pillow_image(value):
        from tdfs.rendering.images import pillow_panel

        return pillow_panel(value, detail)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name in ITEM_SIZES:
        value = LazyArray.of(np.asarray(value))
    match value:
        case LazyArray():
            return array_panel(value, detail)
        case str():
            return _text_panel(value, detail)
        case bytes():
            return _bytes_panel(value, detail)
        case Number():
            return Panel("number", type(value).__name__, str(value))
        case dict() | list() | tuple() | None:
            return _json_panel(value, detail)
    panel = _text_panel(str(value), detail)
    panel.kind, panel.label = "json", type(value).__name__
    return panel


def _bytes_panel(raw: bytes, detail: Detail) -> Panel:
    panel = file_panel(file := InMemory(raw), "", detail)
    panel.file = file
    if panel.media_type and panel.kind != "image" and len(raw) <= _MOST_EMBEDDED_BYTES:
        panel.data = raw
    else:
        panel.media_type = ""  # since it has no address
    return panel


def _json_panel(value: Any, detail: Detail) -> Panel:
    encoder = json.JSONEncoder(ensure_ascii=False, indent=2, default=_unknown)
    try:
        text = "".join(islice(encoder.iterencode(value), detail.characters + 1))
    except TypeError:  # a key that JSON has no room for
        text = reprlib.repr(value)
    panel = _text_panel(text, detail)
    panel.kind, panel.label = "json", "null" if value is None else type(value).__name__
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        panel.label, panel.table = counted(len(value), "row"), _table_of(value[:_MOST_ROWS])
        panel.note = f"The first {_MOST_ROWS} are shown." * (len(value) > _MOST_ROWS)
    return panel


def _table_of(rows: list[dict[Any, Any]]) -> list[list[str]]:
    def cell(value: Any) -> str:
        value = _unknown(value) if not isinstance(value, _JSON_TYPES) else value
        text = (
            value
            if isinstance(value, str)
            else json.dumps(value, default=_unknown, ensure_ascii=False, skipkeys=True)
        )
        return text[:_LONGEST_CELL] + "\N{HORIZONTAL ELLIPSIS}" * (len(text) > _LONGEST_CELL)

    names = list(dict.fromkeys(name for row in rows for name in row))
    if len(names) > _MOST_CELLS:
        return []
    return [list(map(str, names)), *([cell(row.get(name, "")) for name in names] for row in rows)]


def _unknown(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return (
        str(value)
        if isinstance(value, date | time | timedelta | Decimal | UUID)
        else reprlib.repr(value)
    )


def _holds_more_than_json(value: Any, depth: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > _LARGEST_ARRAY_IN_JSON or depth >= _SEARCHED_DEPTH - 1
    if isinstance(value, LazyArray | bytes):
        return True
    if depth and isinstance(value, Mapping | list | tuple):
        items = islice(value.values() if isinstance(value, Mapping) else value, _SEARCHED_ITEMS)
        return any(_holds_more_than_json(item, depth - 1) for item in items)
    return _is_pillow_image(value)


def _is_pillow_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # nothing is an image before that is imported
    return isinstance(value, getattr(pillow, "Image", ()))
