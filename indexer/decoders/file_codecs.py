"""The codecs of files, by extension."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from indexer.decoders import measures, serial
from indexer.decoders.codec import (
    Codec,
    Encode,
    Parser,
    by,
    by_maker,
    by_name,
    column,
    no_encoder,
    nothing,
)
from indexer.decoders.values import (
    FileBytes,
    Parse,
    RawTensor,
    Saver,
    Typed,
    ValueMaker,
)
from indexer.schema import Field


def file_codec(parser: Parser = nothing, encode: Encode = no_encoder, **more: Any) -> Codec:
    """A member of an archive, which is shown and copied as it is."""

    def copy(field: Field, raw: bytes, *_: object) -> Typed:
        name = field.name[0]
        stem = name[:-3] if name.lower().endswith(".gz") else name
        return FileBytes(raw, name[stem.rfind(".") + 1 :])

    return Codec(
        lambda _: (None, None), lambda _, stored: {"": stored}, copy, parser, encode=encode, **more
    )


def _pickled_file(read: Callable[[ValueMaker, bytes], Any], encode: Encode) -> Codec:
    return file_codec(by_maker(read), encode, is_plain=False, gives_arrays=False)


def _image_file(pillow_format: str, *, is_lossy: bool = False) -> Codec:
    """Any image is read whatever its extension; the format is the one that is written."""

    def parser(field: Field, maker: ValueMaker) -> Parse:
        from indexer.decoders import images

        to_array = images.to_stored if maker.keeps_channels else images.to_array
        read = images.to_pillow if maker.keeps_images else to_array
        return partial(read, warn=partial(maker.warn, field))

    def encode(value: Any, saver: Saver) -> bytes:
        from indexer.decoders import images

        return images.write(pillow_format, value, saver)

    def pixels(image: Any) -> Any:
        from indexer.decoders import images

        return images.exact_pixels(image)

    def caveat(value: Any) -> str | None:
        if is_lossy and isinstance(value, RawTensor):
            return (
                f"a TensorDict's pixels are compressed as {pillow_format}, which changes them a "
                f"little. To copy {pillow_format} files, read them with decode=False"
            )
        return None

    return file_codec(
        parser,
        encode,
        is_plain=False,
        caveat=caveat,
        is_lossy=is_lossy,
        pixels=pixels,
        holds_images=True,
        measures=measures.OF_IMAGE,
    )


# WebDataset's extensions.
FILE_CODECS = by_name(
    {
        "txt text transcript": file_codec(
            by(serial.read_text), serial.write_text, caveat=serial.text_caveat
        ),
        "cls cls2 index inx id": file_codec(by(serial.read_integer), serial.write_integer),
        "json jsn": file_codec(by(serial.read_json), serial.write_json),
        "mp msg msgpack": file_codec(by(serial.read_msgpack), serial.write_msgpack),
        "cbor": file_codec(by(serial.read_cbor), serial.write_cbor),
        "npy": file_codec(by_maker(serial.read_npy), serial.write_npy, measures=measures.OF_NPY),
        "npz": file_codec(by_maker(serial.read_npz), serial.write_npz),
        "ten tb": file_codec(by_maker(serial.read_ten), serial.write_ten),
        "pkl pickle pyd": _pickled_file(serial.read_pickle, serial.write_pickle),
        "pt pth": _pickled_file(serial.read_torch, serial.write_torch),
        "jpg jpeg jfif": _image_file("JPEG", is_lossy=True),
        "png img image": _image_file("PNG"),
        "tif tiff": _image_file("TIFF"),
        "ppm pgm pbm pnm": _image_file("PPM"),
        "bmp": _image_file("BMP"),
        "webp": _image_file("WEBP"),
        "jp2": _image_file("JPEG2000"),
        "gif": _image_file("GIF"),
        "avif": _image_file("AVIF"),
    }
)
OTHER_FILE = file_codec(measures=measures.OF_BYTES)


@cache
def file_column(extension: str) -> Codec:
    """A column that holds a file of this kind."""
    file = FILE_CODECS.get(extension, OTHER_FILE)
    return column(
        f".{extension}",
        file.parser,
        is_plain=file.is_plain,
        gives_arrays=file.gives_arrays,
        holds_images=file.holds_images,
        measures=file.measures,
        copy=lambda field, raw, *_: FileBytes(raw, extension),
    )
