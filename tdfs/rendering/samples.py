"""Samples as they lie in their shards, each value shown through its decoder."""

import gzip
import io
import json
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from indexer import Snapshot
from indexer.content import Content, ContentFile, InMemory, peek
from indexer.decoders.base import DecodeOptions, PickleNeededError
from indexer.decoders.stored_value import StoredValue
from indexer.errors import DecodeError
from indexer.schema import Field, Kind, Selection
from indexer.units import counted, format_size
from tdfs.rendering.arrays import LazyArray, array_panel
from tdfs.rendering.panels import CARD, MOST_READ_BYTES, Detail, Panel, Preview, explained
from tdfs.rendering.values import file_panel, is_image_extension, value_panels

_AS_PILLOW = DecodeOptions(images="pil")
_GZIP_ROOM = 16  # times the bytes that are parsed, for files such as images
_GZIP_NOTE = "It is too large to decompress."
_PICKLE_NOTE = "It is a pickle, which can run any code, so it is not opened."


def preview_sample(
    snapshot: Snapshot, number: int, detail: Detail, asked_for: Collection[str] = ()
) -> Preview:
    """`asked_for` has names in lower case, of the columns or fields that matter most."""
    location, values = snapshot.locate(number), []
    preview = Preview(
        number, location.key, [], column_panels(snapshot, number, detail, asked_for), location
    )
    try:
        values = stored_values(snapshot, number)
    except DecodeError as error:  # such as a line that is no JSON
        preview.panels.append(Panel("bytes", "", name="sample", error=error.cause))
    for part, stored in sorted(enumerate(values), key=lambda at: not _is_image(at[1])):
        if len(preview.panels) >= detail.panels and name_of(stored.field).lower() not in asked_for:
            preview.left_out[part] = name_of(stored.field)
            continue
        for panel in stored_panels(stored, detail):
            panel.part = part
            preview.panels.append(panel)
    # Files have no order of their own, and a card's first image is its cover.
    if detail is not CARD and any(stored.field.kind != Kind.FILE for stored in values):
        preview.panels.sort(key=lambda panel: panel.part or 0)
    if preview.left_out:
        preview.note = f"It has {counted(len(preview.left_out), 'more field')}."
    name_classes(snapshot, preview.panels)
    for panel in (*preview.panels, *preview.columns):
        panel.is_asked_for = panel.name.lower() in asked_for
    return preview


def stored_values(
    snapshot: Snapshot, number: int, selection: Selection = None
) -> list[StoredValue]:
    """Of one sample. Those that lie in its shard have not been read."""
    (sample,) = snapshot.read_lazily(np.array([number]), selection).samples()
    return [StoredValue(field, value) for field, value in sample if not field.is_branch]


def stored_panels(stored: StoredValue, detail: Detail) -> list[Panel]:
    """At least one. A value that cannot be shown has its error in its place."""
    name, size = name_of(stored.field), format_size(stored_size(stored))
    try:
        panels = list(islice(_panels(name, stored, detail), detail.panels + 1))
        if len(panels) > detail.panels:
            panels[-1] = Panel("bytes", "more", note=f"Its first {detail.panels} parts are shown.")
    except PickleNeededError:
        panels = [Panel("bytes", f"pickle, {size}", note=_PICKLE_NOTE)]
    except Exception as error:  # noqa: BLE001  (decoders raise all kinds)
        panels = [Panel("bytes", size, error=explained(error))]
    for item, panel in enumerate(panels):
        panel.name, panel.item = panel.name or name, item
    return panels


def column_panels(
    snapshot: Snapshot, number: int, detail: Detail, first: Collection[str] = ()
) -> list[Panel]:
    """Those that `first` names, in lower case, come before the others."""
    columns, numbers = snapshot.columns, np.array([number])
    values = (
        (name, columns.restored(name, numbers)[0])
        for name in sorted(columns.shown, key=lambda name: name.lower() not in first)
    )
    known = islice(((name, value) for name, value in values if value is not None), detail.panels)
    return [panel for name, value in known for panel in value_panels(name, value, detail)]


def name_classes(snapshot: Snapshot, panels: list[Panel]) -> None:
    """As in `2 (dog)`, where all the shards that name a field's classes agree."""
    agreed = {"/".join(n): min(own) for n, own in snapshot.schema.classes.items() if len(own) == 1}
    for panel in panels:
        classes = agreed.get(panel.name, ())
        if panel.kind == "number" and panel.text.isdecimal() and int(panel.text) < len(classes):
            panel.text += f" ({classes[int(panel.text)]})"


def name_of(field: Field) -> str:
    return "/".join(map(str, field.path))


def stored_size(stored: StoredValue) -> int:
    """Of a file, an array or a list of files. Any other value counts for nothing."""
    if isinstance(stored.value, list):
        return sum(len(item) for item in stored.value if isinstance(item, bytes))
    file = _file_of(stored)
    return file.size if file else getattr(stored.value, "nbytes", 0)


def decoded_size(stored: StoredValue) -> int:
    """Roughly, from its header."""
    size, file = stored_size(stored), _file_of(stored)
    with suppress(Exception):  # whoever decodes it will be told
        if file and stored.field.is_gzipped:
            return max(size, int.from_bytes(peek(file, max(0, size - 4), 4), "little"))
        if file and stored.field.extension == "npz":
            with ContentFile(file) as raw, zipfile.ZipFile(io.BufferedReader(raw)) as archive:
                return max(size, sum(entry.file_size for entry in archive.infolist()))
        if _is_image(stored):
            return max(size, int(3 * stored.measure("width") * stored.measure("height")))
    return size


def _panels(name: str, stored: StoredValue, detail: Detail) -> Iterator[Panel]:
    file = _file_of(stored)
    if file and stored.field.is_gzipped:
        yield from _gzipped_panels(name, stored.field, file, detail)
    elif (texts := _as_json(stored)) is not None:
        yield from value_panels(name, texts, detail)
    elif stored_size(stored) <= MOST_READ_BYTES and (items := stored.items()):
        for at, item in enumerate(items):
            for panel in _without_address(_panels(f"{name}/{at}", item, detail), f"{name}/{at}"):
                panel.file = panel.file or _file_of(item)
                yield panel
    elif array := _lazy_array(stored):
        yield array_panel(array, detail)
    elif file and not _is_decoded(stored, detail):
        panel = file_panel(file, stored.extension() or "", detail)
        if panel.kind == "text" and stored.field.kind != Kind.FILE:  # so it may be a caption
            panel.label = "text"
        yield panel
    else:
        yield from value_panels(name, stored.decode(_AS_PILLOW), detail)


def _gzipped_panels(name: str, field: Field, file: Content, detail: Detail) -> Iterator[Panel]:
    most = _GZIP_ROOM * detail.parsed_bytes
    with ContentFile(file) as raw, gzip.GzipFile(fileobj=io.BufferedReader(raw)) as inflating:
        inflated = inflating.read(most + 1)
    if len(inflated) > most:
        return iter([Panel("bytes", f"gzip, {format_size(file.size)}", note=_GZIP_NOTE)])
    plain = StoredValue(field._replace(path=(field.extension,)), inflated)
    return _without_address(_panels(name, plain, detail), name)


def _without_address(panels: Iterator[Panel], name: str) -> Iterator[Panel]:
    """For what is inside a field, since a browser would be given the whole of that."""
    for panel in panels:
        panel.name = panel.name or name
        panel.media_type = panel.media_type if panel.data else ""
        yield panel


def _as_json(stored: StoredValue) -> Any:
    """A list that the mount shows as one file, such as one of byte strings that are all text."""
    is_of_bytes = isinstance(stored.value, list) and stored.field.kind != Kind.VALUE
    file = stored.files().get(".json") if is_of_bytes else None
    return json.loads(file.read(0, file.size)) if file else None


def _lazy_array(stored: StoredValue) -> LazyArray | None:
    decoder = stored.decoder
    if "length" not in decoder.measures:  # as every kind of array has
        return None
    files = stored.files()
    npy = files.get(".npy") or files.get("")
    return LazyArray.of_npy(npy, decoder.describe(stored.field)[0]) if npy else None


def _is_decoded(stored: StoredValue, detail: Detail) -> bool:
    """Or else it is shown as a file, of which only a part may be read."""
    gives = stored.decoder.gives
    if gives == "unchanged" or is_image_extension(stored.extension()):
        return False
    is_compact = gives in ("array", "image") or stored.field.extension == "npz"
    return decoded_size(stored) <= (MOST_READ_BYTES if is_compact else detail.parsed_bytes)


def _is_image(stored: StoredValue) -> bool:
    return stored.decoder.gives == "image"


def _file_of(stored: StoredValue) -> Content | None:
    value = stored.value
    if isinstance(value, bytes):
        return InMemory(value)
    return value if hasattr(value, "read") else None
