"""A value as the bytes of a file with a given extension.

Each encoder raises `TypeError` for a value that it would not give back.
"""

import io
import json
import pickle
import struct
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.codecs import extensions
from tdfs.writing import images
from tdfs.writing.values import Node, Opaque, Settled, Tensor, settle, to_json

_TEN_ALIGNMENT = 64


def _plain(value: Any) -> Any:
    if isinstance(value, Opaque):
        return value.value
    if isinstance(value, Settled):
        raise TypeError("it holds tensors")
    return value


def _text(value: Any) -> bytes:
    text = _plain(value)
    if not isinstance(text, str):
        raise TypeError(f"it is of type {type(text).__name__}, not text")
    return text.encode()


def _integer(value: Any) -> bytes:
    if isinstance(value, str):
        with suppress(ValueError):
            if str(int(value)) == value:
                value = int(value)
    number = settle(value)
    if not isinstance(number, Tensor) or number.shape or "int" not in number.dtype:
        raise TypeError("it is not a whole number of 64 bits")
    if (number is value and number.dtype != "int64") or int(number.array()) >= 1 << 63:
        raise TypeError("it would be read back as int64")
    return b"%d" % int(number.array())


def _json(value: Any) -> bytes:
    if isinstance(value, str):  # WebDataset takes a string for JSON that is already encoded
        with suppress(ValueError):
            json.loads(value)
            return value.encode()
    return to_json(_plain(value))


def _array(value: Any) -> NDArray[Any]:
    settled = settle(value)
    if isinstance(settled, Tensor):
        return settled.array()
    if not isinstance(settled, Opaque) or not isinstance(settled.value, np.ndarray | np.generic):
        raise TypeError("it is not an array, a tensor or a number")
    if settled.value.dtype.hasobject:
        raise TypeError("an array of Python objects would be pickled")
    return np.asarray(settled.value)


def _npy(value: Any) -> bytes:
    file = io.BytesIO()
    np.save(file, _array(value), allow_pickle=False)
    return file.getvalue()


def _npz(value: Any) -> bytes:
    node = value if isinstance(value, Mapping) else settle(value)
    arrays = node.children if isinstance(node, Node) and not node.batch else node
    if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
        raise TypeError("it is not a dict of arrays")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:  # `np.savez` takes some names for its own options
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array), zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _ten(value: Any) -> bytes:
    plain = _plain(value)
    chunks = []
    for array in map(_array, plain if isinstance(plain, list) else [plain]):
        code = array.dtype.str[1:]
        if array.dtype.kind not in "iuf" or code == "u4":
            raise TypeError(f"the format has no {array.dtype}")
        header = struct.pack(f"<8s8xq{array.ndim}q", code.encode(), array.ndim, *array.shape)
        chunks += [header, array.tobytes()]
    return b"".join(
        struct.pack("<8sq", b"~TenBin~", len(chunk)) + chunk + bytes(-len(chunk) % _TEN_ALIGNMENT)
        for chunk in chunks
    )


def _msgpack(value: Any) -> bytes:
    import msgpack

    return bytes(msgpack.packb(_plain(value)))


def _cbor(value: Any) -> bytes:
    import cbor2

    return cbor2.dumps(_plain(value))


def _pickle(value: Any) -> bytes:
    return pickle.dumps(_plain(value))


def _torch(value: Any) -> bytes:
    from tdfs.writing.tensordicts import torch_saved

    return torch_saved(value if isinstance(value, Tensor) else _plain(value))


def _image(image_format: str, value: Any) -> bytes:
    return images.encode(image_format, value.value if isinstance(value, Opaque) else value)


ENCODERS: dict[str, Callable[[Any], bytes]] = {
    **dict.fromkeys(extensions.TEXT, _text),
    **dict.fromkeys(extensions.INTEGER, _integer),
    **dict.fromkeys(extensions.JSON, _json),
    **dict.fromkeys(extensions.TENBIN, _ten),
    **dict.fromkeys(extensions.MSGPACK, _msgpack),
    **dict.fromkeys(extensions.PICKLE, _pickle),
    **dict.fromkeys(extensions.TORCH, _torch),
    **{extension: partial(_image, kind) for extension, kind in images.FORMATS.items()},
    "npy": _npy,
    "npz": _npz,
    "cbor": _cbor,
}


def extension_for(value: Tensor | Opaque) -> str:
    """The extension that gives the value back."""
    if isinstance(value, Tensor):
        return "npy" if value.is_numpy else "pth"
    if isinstance(value.value, str):
        return "txt"
    if images.is_image(value.value):
        return images.lossless_extension(value.value)
    return "npy" if isinstance(value.value, np.ndarray) else "json"
