"""Text, JSON, arrays and other serialised values: how each is read."""

import gzip
import io
import json
import pickle
import struct
import zipfile
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, peek
from indexer.decoders.lfs import refuse_pointer
from indexer.decoders.values import Parse, RawTensor, ValueMaker
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES

_LONGEST_NPY_HEADER = 64 << 10  # NumPy refuses far shorter ones
_DEFLATE_BEST_RATIO = 1032
_ORDINARY_RATIO = 16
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

# Every row of a shard is in the one pickle, so it is not loaded again for each.
_loads_once = lru_cache(8)(pickle.loads)


def gunzip(raw: bytes) -> bytes:
    """A gzip file records its size only modulo 4 GiB, so one that may be too large is measured."""
    with gzip.GzipFile(fileobj=io.BytesIO(raw)) as file:
        may_be_too_large = len(raw) * _DEFLATE_BEST_RATIO > MAX_FIELD_BYTES
        kept = min(len(raw) * _ORDINARY_RATIO, MAX_FIELD_BYTES) if may_be_too_large else None
        inflated = io.BytesIO()
        while chunk := file.read(1 << 20):
            inflated.write(chunk)
            if kept is not None and inflated.tell() > kept:
                while file.tell() <= MAX_FIELD_BYTES and file.read(1 << 20):
                    pass
                if file.tell() > MAX_FIELD_BYTES:
                    raise ValueError(f"inflates past the limit of {MAX_FIELD_BYTES} bytes")
                file.seek(inflated.tell())
                kept = None
    return inflated.getvalue()


def read_utf8(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 text (byte {error.start})") from None


def read_text(raw: bytes) -> str:
    return read_utf8(raw).removeprefix("\ufeff").replace("\r\n", "\n")


def read_integer(raw: bytes) -> np.int64:
    try:
        return np.int64(int(raw))
    except ValueError:  # there may be a byte order mark
        return np.int64(int(read_text(raw)))


def read_json(raw: bytes) -> Any:
    return json.loads(read_utf8(raw).removeprefix("\ufeff"))


def read_json_lines(raw: bytes) -> list[Any]:
    values = []
    # Not `splitlines`, which also cuts at characters that a JSON string may hold.
    for number, line in enumerate(read_text(raw).split("\n"), 1):
        try:
            if line.strip():
                values.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}, column {error.colno}: {error.msg}") from None
    return values


def read_npy(maker: ValueMaker, raw: bytes) -> NDArray[Any]:
    # Not `np.load`, which allocates whatever the header asks for, and parses it every time.
    length_end = 10 if raw[6:7] == b"\x01" else 12
    start = length_end + int.from_bytes(raw[8:length_end], "little")
    shape, is_fortran, dtype = _npy_header(raw[: min(start, _LONGEST_NPY_HEADER)])
    if dtype.hasobject:
        maker.check_pickle()
        objects: NDArray[Any] = np.load(io.BytesIO(raw), allow_pickle=True)
        return objects
    values = np.frombuffer(raw, dtype, prod(shape), start)
    return values.reshape(shape, order="F" if is_fortran else "C")


def npy_shape(content: Content) -> tuple[int, ...]:
    head = peek(content, 0, 12)
    length_end = 10 if head[6:7] == b"\x01" else 12
    start = length_end + int.from_bytes(head[8:length_end], "little")
    shape, _, dtype = _npy_header(peek(content, 0, min(start, _LONGEST_NPY_HEADER)))
    if not dtype.hasobject and start + prod(shape) * dtype.itemsize > content.size:
        raise ValueError(f"{content.size} bytes are too few for {dtype} {list(shape)}")
    return shape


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


def read_npz(maker: ValueMaker, raw: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_FIELD_BYTES:
            raise ValueError(f"inflates past the limit of {MAX_FIELD_BYTES} bytes")
        files = ((name.removesuffix(".npy"), archive.read(name)) for name in archive.namelist())
        return maker.group({name: read_npy(maker, data) for name, data in files})


def safetensors_parser(maker: ValueMaker) -> Parse:
    safetensors = import_extra("safetensors", "safetensors")

    def tensor(dtype: str, shape: list[int], data: bytes) -> Any:
        if dtype not in _SAFETENSORS_DTYPES:
            raise ValueError(f"tensors of {dtype} are not read")
        return maker.tensor(RawTensor(_SAFETENSORS_DTYPES[dtype], tuple(shape), data))

    def parse(raw: bytes) -> Any:
        stored = dict(safetensors.deserialize(raw))  # in another order each time
        return maker.group({name: tensor(**stored[name]) for name in sorted(stored)})

    return parse


def read_ten(maker: ValueMaker, raw: bytes) -> list[Any]:
    chunks, position = [], 0
    while position < len(raw):
        magic, length = struct.unpack_from("<8sq", raw, position)
        if magic != _TEN_MAGIC or not 0 <= length <= len(raw) - position - 16:
            raise ValueError(f"damaged .ten chunk at byte {position}")
        chunks.append(raw[position + 16 : position + 16 + length])
        position += 16 + length + -length % _TEN_ALIGNMENT
    arrays = []
    for header, data in zip(chunks[::2], chunks[1::2], strict=True):
        dtype, _, rank = struct.unpack_from("<8s8sq", header)
        shape = struct.unpack_from(f"<{rank}q", header, 24)
        arrays.append(np.frombuffer(data, dtype.rstrip(b"\0").decode()).reshape(shape))
    return list(map(maker.item, arrays))


def read_msgpack(raw: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(raw, strict_map_key=False)


def read_cbor(raw: bytes) -> Any:
    import cbor2

    refuse_pointer(raw)  # whose first bytes are valid CBOR
    return cbor2.loads(raw)


def read_pickle(maker: ValueMaker, raw: bytes) -> Any:
    return maker.unpickle(raw)


def read_pickled_data(maker: ValueMaker, raw: bytes) -> Any:
    return maker.unpickle(raw)["data"]


def read_pickled_rows(maker: ValueMaker, raw: bytes) -> Any:
    maker.check_pickle()
    return _loads_once(raw)


def read_torch(maker: ValueMaker, raw: bytes) -> Any:
    try:
        return maker.torch_load(raw, weights_only=not maker.allow_pickle)
    except pickle.UnpicklingError:
        maker.check_pickle()
        raise
