"""Every use of Pillow's private parts, which is `Image.tile`.

Pillow has no mode for 16-bit colour, and silently keeps 8 bits of it. Only the arguments that an
opened image holds for its decoder tell that this is about to happen, or can prevent it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile


def decoder_arguments(image: ImageFile.ImageFile) -> tuple[Any, ...]:
    """Of an image that is not loaded yet. The first is the raw mode; a PPM's second its maximum."""
    arguments = image.tile[0][3] if image.tile else ""
    return arguments if isinstance(arguments, tuple) and arguments else (arguments,)


def data_offset(image: ImageFile.ImageFile) -> int:
    """Where the header ends, in the file of an image that is not loaded yet."""
    return image.tile[0].offset


def set_raw_mode(image: ImageFile.ImageFile, raw_mode: str) -> None:
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]


def load_as(image: ImageFile.ImageFile, raw_mode: str) -> NDArray[np.uint8]:
    """The pixels, if the file held them in another raw mode."""
    set_raw_mode(image, raw_mode)
    return np.asarray(image)
