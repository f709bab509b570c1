"""Images as files for a tar, and as pixels for a TensorDict."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tdfs.data import images
from tdfs.writing.values import Tensor, settle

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

LOSSY = ("jpg", "jpeg", "jfif")
FORMATS = {
    **dict.fromkeys(LOSSY, "JPEG"),
    **dict.fromkeys(("png", "img", "image"), "PNG"),
    **dict.fromkeys(("tif", "tiff"), "TIFF"),
    **dict.fromkeys(("ppm", "pgm", "pbm", "pnm"), "PPM"),
    "bmp": "BMP",
    "webp": "WEBP",
    "jp2": "JPEG2000",
    "gif": "GIF",
    "avif": "AVIF",
}


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image)


def lossless_extension(image: Image.Image) -> str:
    return "png" if image.mode in _MODES["PNG"] else "tiff"


def encode(image_format: str, value: Any) -> bytes:
    """NumPy arrays have their channels last, and tensors first."""
    image = value if is_image(value) else Image.fromarray(_channels_last(value))
    _require_one_frame(image)
    if image.mode not in _MODES.get(image_format, ()):
        raise TypeError(f"an image of mode {image.mode} is not written as {image_format}")
    file = io.BytesIO()
    image.save(file, image_format, **_OPTIONS.get(image_format, {}))
    return file.getvalue()


def pixels(image: Image.Image | bytes) -> NDArray[Any]:
    """What the Dataset would decode, if that is all there is to the image."""
    opened = images.to_pillow(image) if isinstance(image, bytes) else image
    _require_one_frame(opened)
    is_solid = opened.mode in ("LA", "RGBA") and opened.getchannel("A").getextrema() == (255, 255)
    if not (is_solid or opened.mode in _MODES_THAT_RGB_HOLDS) or "transparency" in opened.info:
        raise TypeError(
            f"as RGB pixels, this image of mode {opened.mode} would lose its palette, inks or "
            "transparency; write it as an array, or to a tar"
        )
    return images.to_array(image) if isinstance(image, bytes) else images.pixels_of(image)


def _require_one_frame(image: Image.Image) -> None:
    if getattr(image, "n_frames", 1) > 1:
        raise TypeError("the image would lose all its frames but one; write its bytes to a tar")


def _channels_last(value: Any) -> NDArray[Any]:
    tensor = settle(value)
    if not isinstance(tensor, Tensor) or tensor.dtype not in ("uint8", "uint16"):
        raise TypeError("an image is a Pillow image, or an array or tensor of uint8 or uint16")
    array = tensor.array()
    if isinstance(value, Tensor) and (array.ndim != 3 or len(array) != 3):
        raise TypeError("it would not be read back in its own shape")
    if array.ndim == 3 and not isinstance(value, np.ndarray):
        array = array.transpose(1, 2, 0)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or not array.size or array.shape[2] > 4:
        raise TypeError(
            f"{list(tensor.shape)} is not the shape of an image: an array has its channels last, "
            "and a tensor first"
        )
    # The Dataset gives 16-bit grey as three equal channels.
    is_deep_grey = tensor.dtype == "uint16" and (array == array[..., :1]).all()
    return array[..., 0] if array.shape[2] == 1 or is_deep_grey else array
