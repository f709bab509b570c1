"""The fields that an Arrow schema gives, with what Hugging Face's features say of them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import pyarrow as pa

from indexer.limits import MAX_KEY_DEPTH
from indexer.schema import ANY_LENGTH, Field, FieldName, Kind

_MEDIA = {"Image": "image", "Audio": "audio", "Video": "video", "Pdf": "pdf"}
_TEXT_TYPES = ("string", "large_string", "string_view")
_BINARY_TYPES = ("binary", "large_binary", "binary_view")


class Leaf(NamedTuple):
    """A column, or a part of a struct, that is one field of a sample.

    Attributes:
        type: Its Arrow type, without an extension.
        places: Its column's place, and then its own in each struct on the way.
        nodes: Its own and those inside it, as `nodes_of` numbers them.
        parents: The nodes of the structs that it is in.
    """

    field: Field
    type: Any
    places: tuple[int, ...]
    nodes: range
    parents: tuple[int, ...]
    classes: tuple[str, ...]

    @property
    def is_file(self) -> bool:
        """Whether it is a struct of `bytes` and `path`."""
        return self.field.kind == Kind.MEDIA and not self.field.shape

    @property
    def content_node(self) -> int:
        """Of a file, that of its bytes. Otherwise its own."""
        return self.file_node("bytes") if self.is_file else self.nodes.start

    def file_node(self, name: str) -> int:
        return self.nodes.start + 1 + int(self.type.get_field_index(name))


def leaves_of(schema: Any) -> list[Leaf]:
    leaves = _leaves(list(schema), _features(schema), (), (), ())
    return [leaf for leaf in leaves if not pa.types.is_null(leaf.type)]


def nodes_of(fields: Iterable[Any]) -> list[Any]:
    """The type of each array that stores these fields, with a parent before its children."""
    found = []
    for field in fields:
        kind = stored_type(field.type)
        found += [kind, *nodes_of(map(kind.field, range(kind.num_fields)))]
    return found


def array_at(batch: Any, places: Sequence[int]) -> Any:
    """It is null wherever a struct that it is in is."""
    array = batch.column(places[0])
    for place in places[1:]:
        array = stored(array).flatten()[place]
    return array


def stored(array: Any) -> Any:
    """Without extension types, which pyarrow knows or not by what else has been imported."""
    return stored(array.storage) if isinstance(array.type, pa.BaseExtensionType) else array


def stored_type(kind: Any) -> Any:
    return stored_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def is_uuid(kind: Any) -> bool:
    return getattr(kind, "extension_name", "") == "arrow.uuid"


def is_list(kind: Any) -> bool:
    return str(kind).startswith(("list", "large_list", "fixed_size_list"))


def _leaves(
    fields: list[Any],
    features: dict[str, Any],
    above: FieldName,
    places: tuple[int, ...],
    parents: tuple[int, ...],
) -> Iterator[Leaf]:
    if len(above) >= MAX_KEY_DEPTH:
        raise pa.ArrowNotImplementedError(f"structs nest deeper than the limit of {MAX_KEY_DEPTH}")
    taken, first = set[str](), parents[-1] + 1 if parents else 0
    for place, field in enumerate(fields):
        names = (field.name + (f"~{number}" if number > 1 else "") for number in count(1))
        taken.add(last := next(name for name in names if name not in taken))
        name, own = (*above, last), (*places, place)
        kind, feature = stored_type(field.type), features.get(field.name)
        nodes = range(first, first := first + len(nodes_of([field])))
        media = _media_field(name, kind, feature)
        if pa.types.is_struct(kind) and not media:
            yield from _leaves(list(kind), _as_dict(feature), name, own, (*parents, nodes.start))
        else:
            found = media or _plain_field(name, field.type)
            yield Leaf(found, kind, own, nodes, parents, _classes(_as_dict(feature)))


def _plain_field(name: FieldName, kind: Any) -> Field:
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _plain_field(name, kind.value_type)
    if is_uuid(kind):
        return Field(name, Kind.VALUE)
    items, shape = stored_type(kind), []
    if str(items) in _TEXT_TYPES:
        return Field(name, Kind.TEXT)
    if str(items) in _BINARY_TYPES or pa.types.is_fixed_size_binary(items):
        return Field(name, Kind.BYTES)
    while is_list(items):
        shape.append(getattr(items, "list_size", ANY_LENGTH))
        items = stored_type(items.value_type)
    if dtype := _number_dtype(items):
        return Field(name, Kind.NUMBERS, dtype, _tensor_shape(kind) or tuple(shape))
    return Field(name, Kind.VALUE)


def _number_dtype(kind: Any) -> str | None:
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else None


def _tensor_shape(kind: Any) -> tuple[int, ...]:
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    is_in_order = is_tensor and sorted(order := kind.permutation or []) == order
    return tuple(kind.shape) if is_in_order else ()


def _media_field(name: FieldName, kind: Any, feature: Any) -> Field | None:
    if _holds_files(kind) and (media := _MEDIA.get(str(_as_dict(feature).get("_type")))):
        return Field(name, Kind.MEDIA, media)
    # Older releases of `datasets` wrote a list's feature as a list of one.
    item = feature[0] if isinstance(feature, list) and feature else _as_dict(feature).get("feature")
    if is_list(kind) and _holds_files(kind.value_type) and _as_dict(item).get("_type") == "Image":
        return Field(name, Kind.MEDIA, "image", (ANY_LENGTH,))
    return None


def _holds_files(kind: Any) -> bool:
    if not pa.types.is_struct(kind) or kind.num_fields != 2:
        return False
    parts = {field.name: str(field.type) for field in kind}
    return parts.get("bytes") in _BINARY_TYPES and parts.get("path") in (*_TEXT_TYPES, "null")


def _features(schema: Any) -> dict[str, Any]:
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        return _as_dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def _classes(feature: dict[str, Any]) -> tuple[str, ...]:
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return tuple(map(str, feature["names"]))
    return _classes(_as_dict(feature["feature"])) if "feature" in feature else ()


def _as_dict(feature: Any) -> dict[str, Any]:
    return feature if isinstance(feature, dict) else {}
