"""A value as a file of the kind that an extension names.

An encoder raises `TypeError` for a value that the Dataset would not decode from the file.
"""

import io
import json
import pickle
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from indexer.schema import Field, Kind
from tdfs.writing.flatten import is_pillow, numpy_lacks, to_json, to_tensor, typed

if TYPE_CHECKING:
    from PIL.Image import Image

_NUMERIC = (Kind.TENSOR, Kind.NUMBERS)
_TEN_MAGIC = b"~TenBin~"
_TEN_ALIGNMENT = 64

# Pillow converts other modes without a word, or fails.
_MODES = {
    "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"),
    "JPEG": ("L", "RGB", "CMYK"),
    "TIFF": ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F"),
    "PPM": ("1", "L", "RGB", "I;16"),
    "BMP": ("1", "L", "P", "RGB"),
    "WEBP": ("RGB", "RGBA"),
    "JPEG2000": ("L", "RGB", "RGBA"),
    "GIF": ("L", "P"),
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},
    "GIF": {"optimize": False},
}
_MODES_THAT_RGB_HOLDS = ("1", "L", "RGB", "I;16", "I", "F")


def extension_for(field: Field, value: Any) -> str:
    """The extension whose decoder gives a tensor, numbers or non-tensor data back."""
    if field.kind != Kind.VALUE:
        return "pth" if numpy_lacks(field.dtype) else "npy"
    if isinstance(value, str):
        return "txt"
    if is_pillow(value):
        return "png" if value.mode in _MODES["PNG"] else "tiff"
    return "npy" if isinstance(value, np.ndarray) else "json"


def encode_exactly(extension: str, field: Field, value: Any) -> bytes:
    """For a field of a TensorDict or a shard, which must come back with its dtype and shape."""
    encode = ENCODERS[extension]
    if field.kind == Kind.VALUE:
        if encode in (_integer, _npz) or (encode is _npy and not hasattr(value, "dtype")):
            raise TypeError("it would be read back as tensors")
        return to_json(value) if encode is _json else encode(value)
    if encode is _torch:
        return _torch(to_tensor(field, value))
    if extension in IMAGE_FORMATS and value.ndim == 3 and len(value) == 3:
        return encode(value.transpose(1, 2, 0))
    if (encode is _npy and not numpy_lacks(field.dtype)) or (
        encode is _integer and field.dtype == "int64"
    ):
        return encode(value)
    raise TypeError("it would be read back with another dtype or shape")


def changes_text(extension: str, value: Any) -> bool:
    """Whether the Dataset would decode other text from such a file."""
    is_text = isinstance(value, str) and ENCODERS.get(extension) is _text
    return is_text and ("\r\n" in value or value.startswith("\ufeff"))


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"it is of type {type(value).__name__}, not text")
    return value.encode()


def _integer(value: Any) -> bytes:
    if isinstance(value, str):
        with suppress(ValueError):
            if str(int(value)) == value:
                value = int(value)
    field, number = typed((), value)
    if field.kind not in _NUMERIC or field.shape or "int" not in field.dtype:
        raise TypeError("it is not a whole number of 64 bits")
    if int(number) >= 1 << 63:
        raise TypeError("it would be read back as int64")
    return b"%d" % int(number)


def _json(value: Any) -> bytes:
    if isinstance(value, str):  # WebDataset takes a string for JSON that is already encoded
        with suppress(ValueError):
            json.loads(value)
            return value.encode()
    return to_json(value)


def _msgpack(value: Any) -> bytes:
    import msgpack

    return bytes(msgpack.packb(value))


def _cbor(value: Any) -> bytes:
    import cbor2

    return cbor2.dumps(value)


def _torch(value: Any) -> bytes:
    import torch

    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _array(value: Any) -> NDArray[Any]:
    field, array = typed((), value)
    if numpy_lacks(field.dtype):
        raise TypeError(f"NumPy has no {field.dtype}")
    if not isinstance(array, np.ndarray | np.generic):
        raise TypeError("it is not an array, a tensor or a number")
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects would be pickled")
    return np.asarray(array, order="C")


def _npy(value: Any) -> bytes:
    file = io.BytesIO()
    np.save(file, _array(value), allow_pickle=False)
    return file.getvalue()


def _npz(value: Any) -> bytes:
    field, arrays = typed((), value)
    if field.kind != Kind.NODE or field.shape:
        raise TypeError("it is not a dict of arrays")
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:  # `np.savez` takes some names for its own options
        for name, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array), zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _ten(value: Any) -> bytes:
    chunks = []
    for array in map(_array, value if isinstance(value, list) else [value]):
        code = array.dtype.str[1:]
        if array.dtype.kind not in "iuf" or code == "u4":
            raise TypeError(f"the format has no {array.dtype}")
        header = struct.pack(f"<8s8xq{array.ndim}q", code.encode(), array.ndim, *array.shape)
        chunks += [header, array.tobytes()]
    return b"".join(
        struct.pack("<8sq", _TEN_MAGIC, len(chunk)) + chunk + bytes(-len(chunk) % _TEN_ALIGNMENT)
        for chunk in chunks
    )


def _image(image_format: str, value: Any) -> bytes:
    """NumPy arrays have their channels last, and tensors first."""
    import PIL.Image

    image = value if is_pillow(value) else PIL.Image.fromarray(_channels_last(value))
    _require_one_frame(image)
    if image.mode not in _MODES.get(image_format, ()):
        raise TypeError(f"an image of mode {image.mode} is not written as {image_format}")
    file = io.BytesIO()
    image.save(file, image_format, **_OPTIONS.get(image_format, {}))
    return file.getvalue()


def _channels_last(value: Any) -> NDArray[Any]:
    field, data = typed((), value)
    if field.kind not in _NUMERIC or field.dtype not in ("uint8", "uint16"):
        raise TypeError("an image is a Pillow image, or an array or tensor of uint8 or uint16")
    array: NDArray[Any] = data
    if array.ndim == 3 and not isinstance(value, np.ndarray):
        array = array.transpose(1, 2, 0)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or not array.size or array.shape[2] > 4:
        raise TypeError(
            f"{list(field.shape)} is not the shape of an image: an array has its channels last, "
            "and a tensor first"
        )
    # The Dataset gives 16-bit grey as three equal channels.
    is_deep_grey = field.dtype == "uint16" and (array == array[..., :1]).all()
    return array[..., 0] if array.shape[2] == 1 or is_deep_grey else array


def rgb_pixels(image: "Image") -> NDArray[Any]:
    """Three channels first, as the Dataset gives an image."""
    require_only_rgb(image)
    if image.mode.startswith(("I", "F")):  # converting would clip them to 8 bits
        return np.broadcast_to(np.asarray(image), (3, image.height, image.width))
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def require_only_rgb(image: "Image") -> None:
    """Raises `TypeError` if there is more to the image than RGB pixels would hold."""
    _require_one_frame(image)
    is_solid = image.mode in ("LA", "RGBA") and np.asarray(image.getchannel("A")).min() == 255
    if not (is_solid or image.mode in _MODES_THAT_RGB_HOLDS) or "transparency" in image.info:
        raise TypeError(
            f"as RGB pixels, this image of mode {image.mode} would lose its palette, inks or "
            "transparency; write it as an array, or to a tar"
        )


def _require_one_frame(image: "Image") -> None:
    if getattr(image, "n_frames", 1) > 1:
        raise TypeError("the image would lose all its frames but one; write its bytes to a tar")


# By WebDataset's extensions.
IMAGE_FORMATS = {
    **dict.fromkeys(["jpg", "jpeg", "jfif"], "JPEG"),
    **dict.fromkeys(["png", "img", "image"], "PNG"),
    **dict.fromkeys(["tif", "tiff"], "TIFF"),
    **dict.fromkeys(["ppm", "pgm", "pbm", "pnm"], "PPM"),
    "bmp": "BMP",
    "webp": "WEBP",
    "jp2": "JPEG2000",
    "gif": "GIF",
    "avif": "AVIF",
}
ENCODERS: dict[str, Callable[[Any], bytes]] = {
    **dict.fromkeys(["txt", "text", "transcript"], _text),
    **dict.fromkeys(["cls", "cls2", "index", "inx", "id"], _integer),
    **dict.fromkeys(["json", "jsn"], _json),
    **dict.fromkeys(["mp", "msg", "msgpack"], _msgpack),
    **dict.fromkeys(["pkl", "pickle", "pyd"], pickle.dumps),
    **dict.fromkeys(["pt", "pth"], _torch),
    "cbor": _cbor,
    "npy": _npy,
    "npz": _npz,
    "ten": _ten,
    "tb": _ten,
    **{extension: partial(_image, name) for extension, name in IMAGE_FORMATS.items()},
}
