"""HDF5 files. robomimic has a group for each episode, and ALOHA a file."""

import io
import os
import re
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.decoders.jpeg import decode_jpeg
from indexer.decoders.media import CameraFrame
from indexer.extras import import_extra
from indexer.formats.arrays.rows import ArrayReader, Arrays, Run, single_run
from indexer.formats.base import SPLIT_ROWS, Format, Priority, Scan, ScanStream
from indexer.options import BuildOptions
from indexer.schema import ANY_BYTES, Field, Kind
from indexer.storage.extents import ShardStream

_DEMO = re.compile(r"data/demo_([0-9]+)/")
_ALOHA_CAMERAS = "observations/images/"
_OPEN_FILES = 64


class Hdf5(Format):
    name, label = "hdf5", "HDF5"
    suffixes = (".h5", ".hdf5")
    priority = Priority.LAST
    options = ("rows",)

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"\x89HDF\r\n\x1a\n")

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan:
        file, arrays = _File(stream), {}

        def note(name: str, node: Any) -> None:
            """Not those that keep their values in other files."""
            if hasattr(node, "dtype") and node.shape is not None:
                if node.is_virtual or node.external:
                    raise ValueError(f"the values of {name} are in other files")
                arrays[name] = node

        file.root.visititems(note)
        if any(map(_DEMO.match, arrays)):
            return _robomimic(file, arrays)
        if {"action", "observations/qpos"} <= arrays.keys():
            arrays.pop("compress_len", None)  # a JPEG's own end says the same
            return file.scan([Run("", len(arrays["action"]), arrays)], np.zeros(1, np.int64))
        run, episode_starts = single_run(stream.name, arrays, options.format_options.get("rows"))
        return file.scan([run], episode_starts)

    def open(self, stream: ShardStream, scan: Scan) -> ArrayReader:
        return ArrayReader(_File(stream), scan)


def _robomimic(file: "_File", arrays: dict[str, Any]) -> Scan:
    demos: dict[str, dict[str, Any]] = {}
    for _, path, group in sorted((int(m[1]), p, m[0]) for p in arrays if (m := _DEMO.match(p))):
        demos.setdefault(group, {})[path.removeprefix(group)] = arrays[path]
    runs = [
        Run(group, len(own.get("actions", next(iter(own.values())))), own)
        for group, own in demos.items()
    ]
    starts = np.cumsum([0, *(run.rows for run in runs)])
    scan = file.scan(runs, starts[:-1])
    for split in (split for split in ("train", "valid") if f"mask/{split}" in arrays):
        groups = {f"data/{name.decode()}/" for name in arrays[f"mask/{split}"][:]}
        bounds = [starts[at : at + 2] for at, group in enumerate(demos) if group in groups]
        scan.arrays[SPLIT_ROWS + split] = np.array(bounds, np.int64).reshape(-1, 2)
    return scan


class _File(Arrays):
    @property
    def root(self) -> Any:
        return _opened(self.stream, os.getpid())

    def array(self, path: str) -> Any:
        return self.root[path]

    def offset_of(self, array: Any) -> int | None:
        offset: int | None = array.id.get_offset()
        return offset

    def field_of(self, name: str, array: Any) -> Field | None:
        path, is_flat = tuple(name.split("/")), len(array.shape) == 1
        if name.startswith(_ALOHA_CAMERAS) and array.ndim == 2 and self.root.attrs.get("compress"):
            return Field(path, Kind.CAMERA)
        if (items := (array.dtype.metadata or {}).get("vlen")) in (None, str, bytes):
            return None if array.dtype.kind == "O" and not items else super().field_of(name, array)
        if is_flat and items == np.uint8:  # such as image files
            return Field(path, Kind.BYTES, ANY_BYTES)
        return Field(path, Kind.VALUE) if is_flat else None

    def value_of(self, field: Field, stored: Any) -> Any:
        if field.kind == Kind.CAMERA:
            return _OpenCvJpeg(stored.tobytes())
        return stored.tolist() if field.kind == Kind.VALUE else super().value_of(field, stored)


@lru_cache(_OPEN_FILES)
def _opened(stream: ShardStream, process: int) -> Any:
    """Through the stream, so that HDF5 takes no lock and holds no descriptor."""
    h5py = import_extra("h5py", "hdf5", shard=stream.name)
    return h5py.File(stream.as_file(io.DEFAULT_BUFFER_SIZE), "r", rdcc_nbytes=0)


class _OpenCvJpeg(CameraFrame):
    """ALOHA hands RGB to OpenCV, which takes it for BGR. Zeros follow the file."""

    def __init__(self, padded: bytes) -> None:
        self._jpeg = padded.rstrip(b"\0")

    def pixels(self) -> NDArray[np.uint8]:
        if (decoded := decode_jpeg(self._jpeg, 1, 1 << 16)) is None:
            raise ValueError("it is no JPEG, or a damaged one")
        return decoded[0][..., ::-1]
