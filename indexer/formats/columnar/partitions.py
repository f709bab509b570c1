"""Columns that a writer has moved out of its files and into folders such as `label=3/`."""

import re
from collections.abc import Collection, Iterator
from urllib.parse import unquote

from indexer.schema import Field, Kind
from indexer.storage.locations import is_http

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?0*[0-9]{1,18}")
_OF_ONE_FOLDER = ("folder",)  # marks a field until `with_one_type` has seen those of all folders


def partitions_of(location: str) -> Iterator[tuple[Field, str]]:
    found: dict[str, str] = {}
    for folder in reversed(location.split("/")[:-1]):
        name, equals, value = (unquote(folder) if is_http(location) else folder).partition("=")
        if not (name and equals):
            break
        found.setdefault(unquote(name), unquote(value))
    for name, value in reversed(found.items()):
        if value != _NULL:
            kind, dtype = (Kind.NUMBERS, "int64") if _INTEGER.fullmatch(value) else (Kind.TEXT, "")
            yield Field((name,), kind, dtype, (), _OF_ONE_FOLDER), value


def with_one_type(fields: Collection[Field]) -> dict[Field, Field]:
    """A column that is text anywhere is text in all its folders."""
    texts = {field.path for field in fields if field.kind == Kind.TEXT}
    return {
        field: Field(field.path, Kind.TEXT) if field.path in texts else Field(*field[:3])
        for field in fields
        if field.is_flat and field.dim_names == _OF_ONE_FOLDER
    }
