"""Images that are in no file of their own, such as a robot's camera in a video."""

import io
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.content import InMemory
from indexer.decoders.base import DecodeOptions, Decoder, Files, Shape
from indexer.schema import Field, Kind


class Shot(ABC):
    """What a reader gives for a field of the kind `CAMERA`. It has not been decoded yet."""

    @abstractmethod
    def pixels(self) -> NDArray[np.uint8]:
        """RGB, as `[height, width, 3]`."""

    def fetch(self) -> None:  # noqa: B027
        """Reads what `pixels` will need, so that a remote batch can wait for all at once."""


class Decoded(NamedTuple):
    """An image for an `ImageDecoder` to crop, which is RGB already."""

    pixels: NDArray[np.uint8]


class Camera(Decoder):
    name, kinds = "camera", (Kind.CAMERA,)
    gives = "image"
    measures = ("width", "height")
    is_required = True

    def decode(self, value: Shot, field: Field, options: DecodeOptions) -> Any:
        pixels = value.pixels()
        if options.images == "pil":
            from PIL import Image

            return Image.fromarray(pixels)
        return Decoded(pixels) if options.images == "open" else pixels.transpose(2, 0, 1)

    def describe(self, field: Field) -> tuple[str, Shape | None]:
        return "image", None

    def measure(self, name: str, stored: Shot, field: Field) -> float:
        return int(stored.pixels().shape[name == "width"])

    def files(self, stored: Shot, field: Field) -> Files:
        return {".png": InMemory(self.to_bytes(stored, field))}

    def to_bytes(self, value: Shot, field: Field) -> bytes:
        image = self.decode(value, field, DecodeOptions(images="pil"))
        image.save(file := io.BytesIO(), "png", compress_level=1)
        return file.getvalue()
