"""Applying a decoder to a stored value, which may be gzipped, a list of files, or not read yet."""

import gzip
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from indexer.content import InMemory, read_all
from indexer.decoders.base import DecodeOptions, Decoder, Files, Shape
from indexer.decoders.media import Bytes
from indexer.decoders.registry import decoder_for, named_decoders
from indexer.decoders.signatures import refuse_pointer
from indexer.limits import MAX_FIELD_BYTES
from indexer.schema import Field, Kind

Decode: TypeAlias = Callable[[Any], Any]

_DEFLATE_BEST_RATIO = 1032
_ORDINARY_RATIO = 16
_NO_PICKLES = DecodeOptions()


class StoredValue(NamedTuple):
    """One value of a `Batch`, from `Snapshot.read` or `read_lazily`."""

    field: Field
    value: Any

    @property
    def decoder(self) -> Decoder:
        return decoder_for(self.field)

    def decode(self, options: DecodeOptions = _NO_PICKLES, name: str | None = None) -> Any:
        """With the field's own decoder, or with the one of this name."""
        field, value = self.field, read_all(self.value)
        decoder = named_decoders()[name] if name else self.decoder
        try:
            return for_stored(field, lambda one: decoder.decode(one, field, options))(value)
        except Exception:
            refuse_pointer(value)
            raise

    def measure(self, name: str) -> float:
        """One of its decoder's `measures`."""
        value = gunzip(read_all(self.value)) if self.field.is_gzipped else self.value
        return self.decoder.measure(name, _as_content(value), self.field)

    def extension(self) -> str | None:
        """Of its bytes, if they are a file; without any `.gz`."""
        if self.field.kind == Kind.FILE:
            return self.field.extension
        return self.decoder.extension(_as_content(self.value), self.field)

    def items(self) -> list["StoredValue"] | None:
        """Its files, if it is a list of them. An item may be a list too, None or a path."""
        items = self.decoder.items(_as_content(self.value), self.field)
        return None if items is None else [StoredValue(*item) for item in items]

    def files(self) -> Files:
        """What shows it in the mount. A file that is the stored bytes is `value` itself."""
        if self.field.kind == Kind.FILE:
            return {"": _as_content(self.value)}
        return (
            {} if self.field.is_branch else self.decoder.files(_as_content(self.value), self.field)
        )


def for_stored(field: Field, decode: Decode) -> Decode:
    """From a function of one file or value to a function of what the field stores."""
    if field.is_gzipped:
        return lambda raw: decode(gunzip(raw))
    may_be_list = field.kind != Kind.FILE and isinstance(decoder_for(field), Bytes)
    return _for_each_file(decode) if may_be_list else decode


def _for_each_file(decode: Decode) -> Decode:
    """It goes into lists, and passes over nulls and the paths of files that lie elsewhere."""

    def each(value: Any) -> Any:
        if isinstance(value, bytes):
            return decode(value)
        return list(map(each, value)) if isinstance(value, list) else value

    return each


def stored_bytes(field: Field, values: Sequence[Any]) -> Sequence[bytes]:
    """A column as `Index.read` gives it."""
    if field.kind == Kind.FILE:
        return values
    to_bytes = decoder_for(field).to_bytes
    return [to_bytes(value, field) for value in values]


def describe(field: Field) -> tuple[str | None, Shape | None]:
    """The dtype and shape that `tdfs info` shows; None where only decoding would tell."""
    return (None, None) if field.kind == Kind.FILE else decoder_for(field).describe(field)


def _as_content(value: Any) -> Any:
    return InMemory(value) if isinstance(value, bytes) else value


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
