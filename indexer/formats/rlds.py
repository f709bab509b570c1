"""RLDS: TFRecords of TensorFlow Datasets, in which a record is a whole episode.

`features.json` gives the shapes and types that a record lacks. A record may have hundreds of
megabytes, so the index keeps the span of each list of numbers and of each string in it.
"""

import io
import json
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.batch import Column, Spans
from indexer.decoders.dtypes import STORED_DTYPES, to_stored
from indexer.errors import stale
from indexer.formats.base import STEP_COUNTS, Scan, ScanStream, json_array, json_in, read_side_file
from indexer.formats.tfrecord import TfRecord, frames
from indexer.options import BuildOptions
from indexer.schema import ANY_BYTES, ANY_LENGTH, PER_STEP, Field, Integers, Kind
from indexer.storage.extents import ShardStream

_STRINGS, _FLOATS, _INTEGERS = 1, 2, 3  # the fields of a `tf.train.Feature`
_DTYPES = {_FLOATS: "float32", _INTEGERS: "int64"}


class _Feature(NamedTuple):
    """One value of a step, or of an episode, and how a record stores it."""

    name: str
    kind: str
    dtype: str
    shape: tuple[int, ...]
    is_per_step: bool
    form: int
    encoding: str = ""  # of an array that is stored as a string

    @property
    def of_step(self) -> Field:
        return Field((self.name,), self.kind, self.dtype, self.shape)

    @property
    def of_episode(self) -> Field:
        if not self.is_per_step:
            return self.of_step
        if self.kind == Kind.TEXT:
            return Field((self.name,), Kind.VALUE, dim_names=PER_STEP)
        return self.of_step._replace(shape=(ANY_LENGTH, *self.shape), dim_names=PER_STEP)


class Rlds(TfRecord):
    name, label = "rlds", "RLDS"
    is_dialect = True

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan | None:  # type: ignore[override]
        if (features := _described(stream)) is None:
            return None
        spans: dict[str, array[int]] = defaultdict(lambda: array("q"))
        firsts: dict[str, array[int]] = defaultdict(lambda: array("q", [0]))
        counts, trailers = array("q"), array("q")
        for row, (offset, data, checksum) in enumerate(frames(stream)):
            stored = _stored_lists(data)
            for name in (name for name in stored if name not in features and not row):
                features[name] = _undescribed(name, stored[name][0])
            for name in features:
                own = stored[name][1] if name in stored else []
                spans[name].extend(n for start, end in own for n in (offset + start, end - start))
                firsts[name].append(len(spans[name]) // 2)
            counts.append(_step_count(row, data, stored, features))
            trailers.extend((offset + len(data), checksum))
        used = [feature for feature in features.values() if spans[feature.name]]
        scan = Scan(len(counts), {feature.of_episode: len(counts) for feature in used})
        narrow = np.min_scalar_type(stream.size)
        for at, feature in enumerate(used):
            scan.arrays[f"spans {at}"] = np.array(spans[feature.name], narrow).reshape(-1, 2)
            scan.arrays[f"firsts {at}"] = np.array(firsts[feature.name], narrow)
        scan.arrays[STEP_COUNTS], scan.arrays["trailers"] = np.array(counts), np.array(trailers)
        scan.arrays["features"] = json_array(used)
        return scan

    def open(self, stream: ShardStream, scan: Scan) -> "_Reader":  # type: ignore[override]
        return _Reader(stream, scan)


# features.json


def _described(stream: ScanStream) -> dict[str, _Feature] | None:
    """None unless it is beside the shard, and has `steps`."""
    file = stream.companions.probe("features.json") if ".tfrecord-" in stream.path.name else None
    if file is None:
        return None
    top = json.loads(read_side_file(file)).get("featuresDict", {}).get("features", {})
    if "sequence" not in top.get("steps", ()):
        return None
    steps = _features("steps", top.pop("steps")["sequence"]["feature"], is_per_step=True)
    others = (f for name, own in top.items() for f in _features(name, own, is_per_step=False))
    return {feature.name: feature for feature in sorted([*steps, *others])}


def _features(name: str, node: dict[str, Any], *, is_per_step: bool) -> Iterator[_Feature]:
    """Without those of no fixed shape, which come as they are stored."""
    for key, inner in node.get("featuresDict", {}).get("features", {}).items():
        yield from _features(f"{name}/{key}", inner, is_per_step=is_per_step)
    leaf = node.get("tensor") or node.get("image") or {}
    shape = tuple(map(int, leaf.get("shape", {}).get("dimensions", ())))
    dtype, encoding = leaf.get("dtype", "uint8"), leaf.get("encoding", "none")
    if "text" in node or (dtype == "string" and not shape):
        yield _Feature(name, Kind.TEXT, "", (), is_per_step, _STRINGS)
    elif "classLabel" in node:
        yield _Feature(name, Kind.NUMBERS, "int64", (), is_per_step, _INTEGERS)
    elif "image" in node and dtype != "float32":
        yield _Feature(name, Kind.MEDIA, "image", (), is_per_step, _STRINGS)
    elif leaf and dtype in STORED_DTYPES and min(shape, default=0) >= 0:
        encoding = "png" if "image" in node else "" if encoding == "none" else encoding
        form = _STRINGS if encoding else _FLOATS if "float" in dtype else _INTEGERS
        yield _Feature(name, Kind.NUMBERS, dtype, shape, is_per_step, form, encoding)


def _undescribed(name: str, form: int) -> _Feature:
    kind, dtype = (Kind.NUMBERS, _DTYPES[form]) if form in _DTYPES else (Kind.BYTES, ANY_BYTES)
    return _Feature(name, kind, dtype, (ANY_LENGTH,), False, form)


# Records. protobuf does not tell where a value lies.


def _stored_lists(data: bytes) -> dict[str, tuple[int, list[tuple[int, int]]]]:
    """Each feature's form, and the bounds of its strings or of its packed numbers."""
    lists = {}
    for _, *features in _parts(data, 0, len(data)):
        for _, *entry in _parts(data, *features):
            parts = {number: bounds for number, *bounds in _parts(data, *entry)}
            for form, *values in _parts(data, *parts.get(2, (0, 0))):
                own = [(start, end) for _, start, end in _parts(data, *values)]
                lists[data[slice(*parts[1])].decode()] = form, own
    return lists


def _parts(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number and the bounds of each field of a message, all of which must have a length."""
    while at < end:
        tag, size, shift = data[at], 0, 0
        while data[at := at + 1] > 127:
            size, shift = size | (data[at] & 127) << shift, shift + 7
        size |= data[at] << shift
        if tag & 0x87 != 2 or at + 1 + size > end:
            raise ValueError("a record is no tf.Example with packed numbers")
        yield tag >> 3, at + 1, (at := at + 1 + size)


def _step_count(row: int, data: bytes, stored: Any, features: dict[str, _Feature]) -> int:
    counts = {}
    for feature in features.values():
        form, bounds = stored.get(feature.name, (feature.form, []))
        if form != feature.form or (form != _STRINGS and len(bounds) > 1):
            raise ValueError(f"record {row} does not store {feature.name} as features.json says")
        values, size = len(bounds), 1
        if form != _STRINGS:
            values = len(_numbers(form, b"".join(data[start:end] for start, end in bounds)))
            size = prod(feature.shape)
        if feature.is_per_step and size:
            counts[feature.name] = values / size
    (_, first), *others = counts.items()
    for name, count in others:
        if count != first or count % 1:
            raise ValueError(f"record {row} has {first:g} steps, but {count:g} of {name}")
    return int(first)


def _numbers(form: int, packed: bytes) -> NDArray[Any]:
    if form == _FLOATS or not packed:
        return np.frombuffer(packed, "<f4")
    groups = np.frombuffer(packed, np.uint8)  # of 7 bits, the last of a number being below 128
    starts = np.flatnonzero(np.append(True, groups[:-1] < 128))
    shifts = 7 * (np.arange(len(groups)) - starts.repeat(np.diff(starts, append=len(groups))))
    return np.add.reduceat((groups & 127).astype(np.int64) << shifts, starts)


class _Reader:
    def __init__(self, stream: ShardStream, scan: Scan) -> None:
        self._stream, self._arrays = stream, scan.arrays
        listed = json_in(scan.arrays["features"])
        features = (_Feature(*own)._replace(shape=tuple(own[3])) for own in listed)
        self._features = {own.of_episode: (at, own) for at, own in enumerate(features)}

    def take(self, rows: Integers, fields: Sequence[Field]) -> Iterator[Column]:
        self._check(rows)
        for field in fields:
            yield Column(field, self._whole(*self._features[field], rows))

    def take_steps(
        self, places: Integers, rows: Integers, fields: Sequence[Field]
    ) -> Iterator[Column]:
        self._check(rows)
        for at, feature in map(self._features.__getitem__, fields):
            yield Column(feature.of_step, self._steps(at, feature, rows, places))

    def _steps(self, at: int, feature: _Feature, rows: Integers, places: Integers) -> Any:
        if not feature.is_per_step:
            return self._whole(at, feature, rows)
        spans, firsts = self._arrays[f"spans {at}"], self._arrays[f"firsts {at}"][rows]
        if feature.form == _STRINGS:
            own = Spans(*spans[firsts.astype(np.int64) + places].astype(np.int64).T)
            return np.stack(self._strings(feature, *own[:2])) if feature.encoding else own
        if feature.dtype == "float32":
            size = 4 * prod(feature.shape)
            return Spans(
                spans[firsts, 0].astype(np.int64) + size * places, np.full(len(rows), size)
            )
        distinct, owners = np.unique(rows, return_inverse=True)
        episodes = self._whole(at, feature, distinct)
        return np.stack([episodes[n][place] for n, place in zip(owners, places, strict=True)])

    def _whole(self, at: int, feature: _Feature, rows: Integers) -> list[Any]:
        spans, firsts, values = self._arrays[f"spans {at}"], self._arrays[f"firsts {at}"], []
        shape = (ANY_LENGTH,) * feature.is_per_step + feature.shape
        for row in rows.tolist():
            own: Any = self._strings(feature, *spans[firsts[row] : firsts[row + 1]].T)
            if feature.kind == Kind.NUMBERS:
                own = own if feature.encoding else _numbers(feature.form, b"".join(own))
                own = to_stored(np.array(own), feature.dtype).reshape(shape)[()]
            elif feature.is_per_step and feature.kind == Kind.TEXT:
                own = [text.decode() for text in own]
            elif not shape:
                (own,) = own
            values.append(own)
        return values

    def _strings(self, feature: _Feature, offsets: NDArray[Any], sizes: NDArray[Any]) -> list[Any]:
        strings = self._stream.read_many(offsets.tolist(), sizes.tolist())
        if not feature.encoding:
            return strings
        decoders: dict[str, Any] = {"zlib": zlib.decompress, "png": _png_bytes, "bytes": bytes}
        raw = map(decoders[feature.encoding], strings)
        return [
            np.frombuffer(own, STORED_DTYPES[feature.dtype]).reshape(feature.shape) for own in raw
        ]

    def _check(self, rows: Integers) -> None:
        """A file that only looks like the indexed one must have the same records."""
        for row in set(rows.tolist()) if self._stream.is_copy else ():
            offset, checksum = self._arrays["trailers"][2 * row : 2 * row + 2].tolist()
            if int.from_bytes(self._stream.read(offset, 4), "little") != checksum:
                raise stale(self._stream.name, f"record {row} has changed since it was indexed")


def _png_bytes(png: bytes) -> bytes:
    """The four channels of such an image are the bytes of a float."""
    from PIL import Image

    return Image.open(io.BytesIO(png), formats=["png"]).tobytes()
