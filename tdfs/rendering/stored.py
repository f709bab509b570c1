"""Samples as they lie in their shards, shown through the tree's files and the table of codecs."""

import gzip
import io
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from indexer import (
    Content,
    ContentFile,
    Field,
    InMemory,
    Kind,
    Located,
    OpenShards,
    PickleNeededError,
    Selection,
    ValueMaker,
    codec_of,
    counted,
    extension_of,
    format_size,
    is_gzipped,
    locate,
    location_of,
    look_up,
    naming_pointers,
    peek,
)
from tdfs.mounting.nodes import StoredFile
from tdfs.rendering.arrays import LazyArray, array_panel
from tdfs.rendering.panels import MOST_READ_BYTES, Detail, Panel, Sheet, explained
from tdfs.rendering.recognition import file_panel, value_panels

_GZIP_ROOM = 16  # times the bytes that are parsed, for files such as images
_GZIP_NOTE = "It is too large to decompress."
_PICKLE_NOTE = "It is a pickle, which can run any code, so it is not opened."


class StoredField(NamedTuple):
    """One field of one sample, of which nothing has been read."""

    field: Field
    file: StoredFile

    @property
    def name(self) -> str:
        return "/".join(map(str, self.field.path))

    def download(self) -> tuple[str, Content]:
        """The most useful of its files in the tree, and what that adds to its name."""
        files = codec_of(self.field).files(self.field, self.file)
        if ".npy" in files:
            return ".npy", files[".npy"]
        return next(iter(files.items())) if len(files) == 1 else (".bin", self.file)

    def panels(self, detail: Detail) -> list[Panel]:
        try:
            panels = list(islice(self._panels(detail), detail.panels + 1))
            if len(panels) > detail.panels:
                panels[-1] = Panel(
                    "bytes", "more", note=f"Its first {detail.panels} parts are shown."
                )
        except PickleNeededError:
            panels = [Panel("bytes", f"pickle, {format_size(self.file.size)}", note=_PICKLE_NOTE)]
        except Exception as error:  # noqa: BLE001  (decoders raise all kinds)
            panels = [Panel("bytes", format_size(self.file.size), error=explained(error))]
        for item, panel in enumerate(panels):
            panel.name, panel.item = panel.name or self.name, item
        return panels

    def decoded_size(self) -> int:
        """Roughly, from its header."""
        size, measures = self.file.size, codec_of(self.field).measures
        with suppress(Exception):  # whoever decodes it will be told
            if is_gzipped(self.field):
                size = max(size, int.from_bytes(peek(self.file, max(0, size - 4), 4), "little"))
            elif extension_of(self.field) == "npz":
                size = _unzipped_size(self.file)
            elif codec_of(self.field).holds_images:
                width, height = (measures[s](self.field, self.file) for s in ("width", "height"))
                size = max(size, int(3 * width * height))
        return size

    def _panels(self, detail: Detail) -> Iterator[Panel]:
        field, codec, extension = self.field, codec_of(self.field), extension_of(self.field)
        if field.kind == Kind.LOST:
            raise ValueError(field.dtype)
        file: Content = self.file
        if is_gzipped(field):
            file = _inflated(file, most := _GZIP_ROOM * detail.parsed_bytes)
            if file.size > most:
                yield Panel("bytes", f"gzip, {format_size(self.file.size)}", note=_GZIP_NOTE)
                return
        if array := _lazy_array(field, file):
            yield array_panel(array, detail)
        elif not (codec.is_plain or codec.holds_images):
            raise PickleNeededError
        elif codec.holds_images and not extension and file.size <= MOST_READ_BYTES:
            # Such a column holds one image or several, which a copy gives as files or as Pillow's.
            copy = codec.copy(field, file.read(0, file.size), 0, ValueMaker())
            yield from value_panels(self.name, copy, detail)
        elif (
            codec.is_plain
            and (parse := codec.parser(field, ValueMaker()))
            and _is_light(field, file, detail)
        ):
            value = naming_pointers(parse)(peek(file, 0, file.size))
            yield from value_panels(self.name, value, detail)
        else:
            panel = file_panel(file, extension, detail)
            if file is not self.file:  # a browser would be given the gzipped bytes
                panel.media_type = ""
            yield panel


class _Capped:
    """A file for a codec that might read all of it, as that of a TFRecord's integers does."""

    def __init__(self, file: Content) -> None:
        self._file, self.size = file, file.size

    def read(self, offset: int, size: int) -> bytes:
        if size > MOST_READ_BYTES:
            raise ValueError("it is too large to show")
        return self._file.read(offset, size)


def stored_fields(
    shards: OpenShards, number: int, selection: Selection = None
) -> list[StoredField]:
    located = locate(shards.catalog, np.array([number]), selection, with_keys=False)
    return fields_at(shards, located)[0]


def fields_at(shards: OpenShards, located: Located) -> list[list[StoredField]]:
    """Those of each sample."""
    samples: list[list[StoredField]] = [[] for _ in located.rows]
    for fields, *matrices in located.groups:
        for at, offsets, sizes in zip(*(matrix.tolist() for matrix in matrices), strict=True):
            file = partial(StoredFile, shards[int(located.shards[at])], int(located.rows[at]))
            samples[at] = [
                StoredField(field, file(offset, size, mtime=0))
                for field, offset, size in zip(fields, offsets, sizes, strict=True)
                if not field.is_branch
            ]
    return samples


def stored_sheet(shards: OpenShards, number: int, detail: Detail) -> Sheet:
    location, fields = location_of(shards, number), stored_fields(shards, number)
    sheet = Sheet(number, location.key, [], column_panels(shards, number, detail), location)
    images_first = sorted(enumerate(fields), key=lambda at: not codec_of(at[1].field).holds_images)
    for shown, (part, stored) in enumerate(images_first):
        if len(sheet.panels) >= detail.panels:
            sheet.note = f"It has {counted(len(fields) - shown, 'more field')}."
            break
        for panel in stored.panels(detail):
            panel.part = part
            sheet.panels.append(panel)
    name_classes(shards, sheet.panels)
    return sheet


def name_classes(shards: OpenShards, panels: list[Panel]) -> None:
    """As in `2 (dog)`, where all the shards that name a field's classes agree."""
    for panel in panels:
        named = [f for f in shards.catalog.class_names if "/".join(f.name) == panel.name]
        is_label = len(named) == 1 and panel.kind == "number" and panel.text.isdecimal()
        if is_label and int(panel.text) < len(named[0].dim_names):
            panel.text += f" ({named[0].dim_names[int(panel.text)]})"


def column_panels(shards: OpenShards, number: int, detail: Detail) -> list[Panel]:
    catalog, numbers = shards.catalog, np.array([number])
    values = ((name, look_up(catalog, name, numbers)[0]) for name in catalog.columns)
    known = islice(((name, value) for name, value in values if value is not None), detail.panels)
    return [panel for name, value in known for panel in value_panels(name, value, detail)]


def _lazy_array(field: Field, file: Content) -> LazyArray | None:
    codec = codec_of(field)
    if "length" not in codec.measures:  # as every kind of array has
        return None
    files = codec.files(field, _Capped(file))
    return LazyArray.of_npy(files.get(".npy", file), codec.describe(field)[0])


def _is_light(field: Field, file: Content, detail: Detail) -> bool:
    if extension_of(field) == "npz":
        return max(file.size, _unzipped_size(file)) <= MOST_READ_BYTES
    is_array = "length" in codec_of(field).measures
    return file.size <= (MOST_READ_BYTES if is_array else detail.parsed_bytes)


def _unzipped_size(file: Content) -> int:
    with ContentFile(file) as raw, zipfile.ZipFile(io.BufferedReader(raw)) as archive:
        return sum(entry.file_size for entry in archive.infolist())


def _inflated(file: Content, most: int) -> Content:
    """Up to a byte more than `most`."""
    with ContentFile(file) as raw, gzip.GzipFile(fileobj=io.BufferedReader(raw)) as inflating:
        return InMemory(inflating.read(most + 1))
