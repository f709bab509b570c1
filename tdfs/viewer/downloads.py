"""A field's file as a response, whole or in the range that a player asks for."""

from collections.abc import Iterator
from itertools import chain
from urllib.parse import quote

from flask import Response, request
from werkzeug.exceptions import RequestedRangeNotSatisfiable

from indexer.content import Content, InMemory
from indexer.decoders.signatures import extension_by_content
from indexer.decoders.stored_value import StoredValue
from indexer.names import to_bytes
from tdfs.rendering.values import MEDIA_TYPES

_CHUNK = 1 << 20
_IMAGE_TYPES = {kind: f"image/{kind}" for kind in ("png", "gif", "webp", "bmp", "avif")}
_HARMLESS_TYPES = MEDIA_TYPES | _IMAGE_TYPES | {"jpg": "image/jpeg"}


def file_of(stored: StoredValue) -> tuple[str, Content]:
    """The most useful of its files in the mount, and what that adds to its name."""
    files = stored.files()
    if ".npy" in files:
        return ".npy", files[".npy"]
    if len(files) == 1:
        return next(iter(files.items()))
    if hasattr(stored.value, "read"):
        return ".bin", stored.value
    return ".bin", InMemory(stored.decoder.to_bytes(stored.value, stored.field))


def file_response(file: Content, name: str, *, is_download: bool) -> Response:
    """Only images, audio and video are given a type. A browser can only save anything else."""
    start, stop, status = 0, file.size, 200
    if request.range and len(request.range.ranges) == 1 and file.size:
        if (asked := request.range.range_for_length(file.size)) is None:
            raise RequestedRangeNotSatisfiable(file.size)
        (start, stop), status = asked, 206
    extension = extension_by_content(file) or name.rpartition(".")[2]
    media_type = None if is_download else _HARMLESS_TYPES.get(extension.lower())
    chunks = _chunks(file, start, stop)
    first = next(chunks, b"")  # now, while a changed shard can still be answered with its error
    response = Response(chain([first], chunks), status)
    response.content_type = media_type or "application/octet-stream"
    response.content_length, response.accept_ranges = stop - start, "bytes"
    if status == 206:
        response.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
    disposition, spelled = "inline" if media_type else "attachment", quote(to_bytes(name), safe="")
    response.headers["Content-Disposition"] = f"{disposition}; filename*=UTF-8''{spelled}"
    return response


def _chunks(file: Content, start: int, stop: int) -> Iterator[bytes]:
    return (file.read(at, min(_CHUNK, stop - at)) for at in range(start, stop, _CHUNK))
