"""What a header says of a value, such as an image's width, for a column to keep."""

import struct
from collections.abc import Callable, Mapping
from typing import TypeAlias

from indexer.content import Content, peek
from indexer.decoders import mds_columns, serial, sounds
from indexer.schema import Field

Measure: TypeAlias = Callable[[Field, Content], float]
Measures: TypeAlias = Mapping[str, Measure]


def _sides(size: Callable[[Content], tuple[int, ...]]) -> Measures:
    return {"width": lambda _, file: size(file)[0], "height": lambda _, file: size(file)[1]}


def _image_size(content: Content) -> tuple[int, int]:
    from indexer.decoders import images

    return images.size_of(content)


def _first(shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("a single number has no length")
    return shape[0]


def _mds_array_length(field: Field, content: Content) -> int:
    head = peek(content, 0, mds_columns.LONGEST_ARRAY_HEADER)
    return _first(mds_columns.array_header(field.dtype, head, content.size).shape)


OF_IMAGE = _sides(_image_size)
OF_MDS_PIXELS = _sides(lambda content: struct.unpack("<II", peek(content, 0, 8)))
OF_SOUND: Measures = {"duration": lambda _, content: sounds.duration(content)}
OF_BYTES: Measures = {**OF_IMAGE, **OF_SOUND}  # which may be either
OF_NPY: Measures = {"length": lambda _, content: _first(serial.npy_shape(content))}
OF_MDS_ARRAY: Measures = {"length": _mds_array_length}
OF_TENSOR: Measures = {"length": lambda field, _: _first(field.shape)}
OF_NESTED: Measures = {"length": lambda field, _: len(field.shape[1:]) // field.shape[0]}
