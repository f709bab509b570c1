"""Text, whole numbers and JSON, and values that a format gives ready made."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from indexer.decoders.base import DecodeOptions, Decoder, Shape
from indexer.schema import Field, Kind


class TextColumn(Decoder):
    """Unlike a text file, a column is given exactly as it was written."""

    name = "text-column"
    kinds = (Kind.TEXT,)
    gives = "text"

    def for_field(self, field: Field) -> Decoder:
        return Json() if field.dtype == Json.name else self

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> str:
        return read_utf8(value)

    def decode_all(self, values: Sequence[bytes], field: Field) -> list[str] | None:
        try:
            return list(map(bytes.decode, values))
        except UnicodeDecodeError:
            return None

    def describe(self, field: Field) -> tuple[str, Shape | None]:
        return field.dtype or "str", None

    def extension(self, stored: Any, field: Field) -> str:
        return "txt"


class PythonValue(Decoder):
    """What a format gives ready made, such as a date or a list of text."""

    name = "value"
    kinds = (Kind.VALUE,)
    is_required = True

    def decode(self, value: Any, field: Field, options: DecodeOptions) -> Any:
        return value

    def decode_all(self, values: Sequence[Any], field: Field) -> Sequence[Any]:
        return values

    def describe(self, field: Field) -> tuple[str, None]:
        return field.kind, None


class Text(Decoder):
    name = "text"
    extensions = ("txt", "text", "transcript")
    gives = "text"

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> str:
        return read_text(value)


class Integer(Decoder):
    name = "integer"
    extensions = ("cls", "cls2", "index", "inx", "id")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> np.int64:
        try:
            return np.int64(int(value))
        except ValueError:  # there may be a byte order mark
            return np.int64(int(read_text(value)))


class Json(Decoder):
    name = "json"
    extensions = ("json", "jsn")

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        return json.loads(read_utf8(value).removeprefix("\ufeff"))


class JsonLines(Decoder):
    name = "jsonl"
    extensions = ("jsonl", "ndjson")
    is_default = False

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> list[Any]:
        values = []
        # Not `splitlines`, which also cuts at characters that a JSON string may hold.
        for number, line in enumerate(read_text(value).split("\n"), 1):
            try:
                if line.strip():
                    values.append(json.loads(line))
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number}, column {error.colno}: {error.msg}") from None
        return values


DECODERS = TextColumn, PythonValue, Text, Integer, Json, JsonLines


def read_utf8(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 text (byte {error.start})") from None


def read_text(raw: bytes) -> str:
    return read_utf8(raw).removeprefix("\ufeff").replace("\r\n", "\n")
