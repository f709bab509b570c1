"""What a codec is, and what the tables of codecs build their entries with."""

from collections.abc import Callable
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from indexer.content import Content
from indexer.decoders import measures
from indexer.decoders.files import Files
from indexer.decoders.lfs import naming_pointers
from indexer.decoders.mds_columns import ArrayHeader
from indexer.decoders.measures import Measures
from indexer.decoders.values import (
    Opaque,
    Parse,
    RawTensor,
    Shape,
    Typed,
    ValueMaker,
)
from indexer.schema import Field

Parser: TypeAlias = Callable[[Field, ValueMaker], Parse | None]


def nothing(*_: object) -> None:
    return None


class Codec(NamedTuple):
    """All that tdfs knows about one kind of value.

    Attributes:
        describe: The dtype and shape that `tdfs info` shows; None where only parsing would tell.
        files: What shows the field in the tree, given its stored bytes.
        copy: The field as `tdfs pack` hands it to a writer, given its bytes and its sample's row.
        parser: Gives the function from the field's bytes to its value, or None if they stay bytes.
        is_plain: Whether parsing gives numbers, text or containers, from which columns can be made.
        gives_arrays: Whether NumPy values that come of parsing are to be tensors in a batch.
        header: The dtype and shape, if the bytes are nothing but the values of one array.
        holds_images: Whether its parser gives images, in the form that the `ValueMaker` asks for.
        gives_sound: Whether its parser gives a `Sound`.
        is_always_parsed: Whether its bytes are tdfs's own making, and of no use to a user.
        strings: For several strings or files in one cell: gives the bytes of each, in lists.
        is_named_by_content: Whether `copy` takes each value's extension from its bytes.
        measures: What a column can take from its header, by name.
    """

    describe: Callable[[Field], tuple[str | None, Shape | None]]
    files: Callable[[Field, Content], Files]
    copy: Callable[[Field, bytes, int, ValueMaker], Typed]
    parser: Parser = nothing
    is_plain: bool = True
    gives_arrays: bool = True
    header: Callable[[Field], ArrayHeader | None] = nothing
    holds_images: bool = False
    gives_sound: bool = False
    is_always_parsed: bool = False
    strings: Callable[[Field, bytes], list[Any]] | None = None
    is_named_by_content: bool = False
    measures: Measures = MappingProxyType({})

    def applying(self, field: Field, function: Parse, maker: ValueMaker) -> Parse:
        """A user's function: of each string of a list, of a parsed value, or else of the bytes."""
        if self.strings or not self.is_always_parsed:
            return self.for_each_file(field, function, maker)
        parse = self.parser(field, maker) or bytes
        return lambda raw: function(maker.item(parse(raw)))

    def for_each_file(self, field: Field, parse: Parse, maker: ValueMaker) -> Parse:
        """From a parser of one file to one of the field, which may hold lists of them."""
        if not self.strings and not self.is_always_parsed:
            return parse
        split = partial(self.strings, field) if self.strings else self.parser(field, maker) or bytes

        def each(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(each, value))
            if not isinstance(value, bytes | None):
                raise TypeError("it holds other values than bytes")
            return None if value is None else maker.item(parse(value))

        return lambda raw: each(split(raw))


def by(parse: Parse) -> Callable[[Field, ValueMaker], Parse]:
    return lambda field, maker: parse


def by_maker(parse: Callable[[ValueMaker, bytes], Any]) -> Callable[[Field, ValueMaker], Parse]:
    return lambda field, maker: partial(parse, maker)


def column(ending: str, parser: Parser = nothing, **more: Any) -> Codec:
    """A column of rows, which is shown as a file with this ending and copied as its value."""

    def copy(field: Field, raw: bytes, row: int, maker: ValueMaker) -> Typed:
        parse = parser(field, maker)
        value = naming_pointers(parse)(raw) if parse else raw
        if isinstance(value, np.ndarray | np.generic):
            return RawTensor(value.dtype.name, value.shape, value.tobytes())
        return Opaque(str(value) if isinstance(value, Decimal) else value)

    codec = Codec(
        lambda field: (field.dtype, None), lambda _, stored: {ending: stored}, copy, parser
    )
    return codec._replace(**more)


def by_name(entries: dict[str, Codec]) -> dict[str, Codec]:
    return {name: codec for names, codec in entries.items() for name in names.split()}


OTHER_COLUMN = column(".bin", measures=measures.OF_BYTES)
