"""Numbers: as a format stores them, and as `.npy`, `.npz`, `.ten` and safetensors files."""

import io
import struct
import zipfile
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, InMemory, is_content, peek, read_all
from indexer.decoders.base import DecodeOptions, Decoder, Files, Shape, files_by_type
from indexer.decoders.dtypes import ITEM_SIZES, npy_header, numpy_dtype, to_array
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES
from indexer.schema import ANY_LENGTH, Field, Kind

_LONGEST_NPY_HEADER = 64 << 10  # NumPy refuses far shorter ones
_TEN_MAGIC = b"~TenBin~"
_TEN_ALIGNMENT = 64
_SAFETENSORS_DTYPES = {
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint", "float")
        for bits in (8, 16, 32, 64)
    },
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class Numbers(Decoder):
    """Arrays, or their bytes. A row that is ragged or holds a null is a list."""

    name = "numbers"
    kinds: tuple[str, ...] = (Kind.NUMBERS,)
    gives = "array"
    measures = ("length",)
    is_required = True

    def decode(self, value: Any, field: Field, options: DecodeOptions) -> Any:
        if isinstance(value, bytes):
            return options.tensor(value, field.dtype, _shape_of(field, len(value)))
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "V":
            return options.tensor(value.tobytes(), field.dtype, value.shape)
        return value

    def decode_all(self, values: Sequence[Any], field: Field) -> Any:
        return values if isinstance(values, np.ndarray) else None

    def describe(self, field: Field) -> tuple[str, Shape]:
        return field.dtype, field.shape

    def measure(self, name: str, stored: Any, field: Field) -> int:
        if isinstance(stored, list):
            return len(stored)
        return length_of(_raw_values(stored, field)[1])

    def files(self, stored: Any, field: Field) -> Files:
        if isinstance(stored, list):
            return files_by_type(stored)
        raw, shape = _raw_values(stored, field)
        if shape:
            return {".npy": NpyFile(raw, field.dtype, shape)}
        return files_by_type(to_array(read_all(raw), field.dtype)[0])


class Npy(Decoder):
    name = "npy"
    extensions = ("npy",)
    gives = "array"
    measures = ("length",)

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> NDArray[Any]:
        return _read_npy(value, options)

    def measure(self, name: str, stored: Content, field: Field) -> int:
        shape, dtype, start = read_npy_header(stored)
        if not dtype.hasobject and start + prod(shape) * dtype.itemsize > stored.size:
            raise ValueError(f"{stored.size} bytes are too few for {dtype} {list(shape)}")
        return length_of(shape)


class Npz(Decoder):
    name = "npz"
    extensions = ("npz",)

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        with zipfile.ZipFile(io.BytesIO(value)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_FIELD_BYTES:
                raise ValueError(f"inflates past the limit of {MAX_FIELD_BYTES} bytes")
            files = ((name.removesuffix(".npy"), archive.read(name)) for name in archive.namelist())
            return options.group({name: _read_npy(data, options) for name, data in files})


class Ten(Decoder):
    """WebDataset's list of arrays."""

    name = "ten"
    extensions = ("ten", "tb")
    gives = "array"

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> list[NDArray[Any]]:
        chunks, position = [], 0
        while position < len(value):
            magic, length = struct.unpack_from("<8sq", value, position)
            if magic != _TEN_MAGIC or not 0 <= length <= len(value) - position - 16:
                raise ValueError(f"damaged .ten chunk at byte {position}")
            chunks.append(value[position + 16 : position + 16 + length])
            position += 16 + length + -length % _TEN_ALIGNMENT
        arrays = []
        for header, data in zip(chunks[::2], chunks[1::2], strict=True):
            dtype, _, rank = struct.unpack_from("<8s8sq", header)
            shape = struct.unpack_from(f"<{rank}q", header, 24)
            arrays.append(np.frombuffer(data, dtype.rstrip(b"\0").decode()).reshape(shape))
        return arrays


class Safetensors(Decoder):
    name = "safetensors"
    extensions = ("safetensors",)
    is_default = False

    def check_installed(self) -> None:
        import_extra("safetensors", "safetensors")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        def tensor(dtype: str, shape: list[int], data: bytes) -> Any:
            if dtype not in _SAFETENSORS_DTYPES:
                raise ValueError(f"tensors of {dtype} are not read")
            return options.tensor(data, _SAFETENSORS_DTYPES[dtype], tuple(shape))

        # They come in another order each time.
        stored = dict(import_extra("safetensors", "safetensors").deserialize(value))
        return options.group({name: tensor(**stored[name]) for name in sorted(stored)})


DECODERS = Numbers, Npy, Npz, Ten, Safetensors


class NpyFile:
    """Raw values, which start `skip` bytes into `source`, behind a `.npy` header."""

    def __init__(self, source: Content, dtype: str, shape: Shape, skip: int = 0) -> None:
        self._source, self._dtype, self._skip = source, dtype, skip
        self._shown: np.dtype[Any] = numpy_dtype(dtype)
        self._header = npy_header(self._shown, shape)
        self.size = len(self._header) + prod(shape) * self._shown.itemsize

    def read(self, offset: int, size: int) -> bytes:
        head = self._header[offset : offset + size]
        start, size = max(0, offset - len(self._header)), size - len(head)
        shown, stored = self._shown.itemsize, ITEM_SIZES[self._dtype]
        first, last = start // shown, -(-(start + size) // shown)
        raw = self._source.read(self._skip + first * stored, (last - first) * stored)
        values = raw if shown == stored else to_array(raw, self._dtype).tobytes()
        return head + values[start % shown : start % shown + size]


def length_of(shape: Shape) -> int:
    if not shape:
        raise ValueError("a single number has no length")
    return shape[0]


def read_npy_header(file: Content) -> tuple[Shape, np.dtype[Any], int]:
    """With the offset of the values."""
    start = _start_of_values(peek(file, 0, 12))
    shape, _, dtype = _npy_header(peek(file, 0, min(start, _LONGEST_NPY_HEADER)))
    return shape, dtype, start


def _raw_values(stored: Any, field: Field) -> tuple[Content, Shape]:
    if is_content(stored):
        return stored, _shape_of(field, stored.size)
    return InMemory(stored.tobytes()), stored.shape


def _shape_of(field: Field, size: int) -> Shape:
    """Of the numbers in `size` bytes."""
    step = prod(dim for dim in field.shape if dim != ANY_LENGTH) * ITEM_SIZES[field.dtype]
    return tuple(size // max(step, 1) if dim == ANY_LENGTH else dim for dim in field.shape)


def _read_npy(raw: bytes, options: DecodeOptions) -> NDArray[Any]:
    # Not `np.load`, which allocates whatever the header asks for, and parses it every time.
    start = _start_of_values(raw)
    shape, is_fortran, dtype = _npy_header(raw[: min(start, _LONGEST_NPY_HEADER)])
    if dtype.hasobject:
        options.check_pickle()
        objects: NDArray[Any] = np.load(io.BytesIO(raw), allow_pickle=True)
        return objects
    values = np.frombuffer(raw, dtype, prod(shape), start)
    return values.reshape(shape, order="F" if is_fortran else "C")


def _start_of_values(head: bytes) -> int:
    length_end = 10 if head[6:7] == b"\x01" else 12
    return length_end + int.from_bytes(head[8:length_end], "little")


@lru_cache(256)
def _npy_header(head: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(head)
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    if version == (3, 0):  # as version 2, which has no UTF-8, but knows escapes
        text = head[12:].decode().encode("ascii", "backslashreplace")
        file = io.BytesIO(struct.pack("<I", len(text)) + text)
    return np.lib.format.read_array_header_2_0(file)
