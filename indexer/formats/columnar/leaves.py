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
_ARRAYS = ("Array2D", "Array3D", "Array4D", "Array5D")
_TEXT_TYPES = ("string", "large_string", "string_view")
_BINARY_TYPES = ("binary", "large_binary", "binary_view")


class Leaf(NamedTuple):
    """A column, or a part of a struct, that is one field of a sample.

    Attributes:
        type: Its Arrow type, without an extension.
        places: Its column's place, and then its own in each struct on the way.
        nodes: Its own and those inside it, as `nodes_of` numbers them.
        parents: The nodes of the structs that it is in.
        classes: The names of each `ClassLabel` that it is or holds.
    """

    field: Field
    type: Any
    places: tuple[int, ...]
    nodes: range
    parents: tuple[int, ...]
    classes: dict[FieldName, tuple[str, ...]]
    is_permuted: bool  # whether it has tensors whose dimensions are stored in another order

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


def dimensions(kind: Any) -> list[int]:
    """Of one level of lists, which has several if it is a tensor."""
    if isinstance(kind, pa.FixedShapeTensorType) and kind.shape:
        return [kind.shape[at] for at in tensor_order(kind) or range(len(kind.shape))]
    return [getattr(stored_type(kind), "list_size", ANY_LENGTH)]


def tensor_order(kind: Any) -> list[int]:
    """For each of a tensor's dimensions, the stored one; or nothing if they are the same."""
    order = list(kind.permutation or []) if isinstance(kind, pa.FixedShapeTensorType) else []
    return [] if order == sorted(order) else order


def _leaves(
    fields: list[Any],
    features: Any,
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
        kind, feature = stored_type(field.type), _part(features, field.name)
        nodes = range(first, first := first + len(nodes_of([field])))
        if pa.types.is_struct(kind) and not _meaning(kind, feature):
            yield from _leaves(list(kind), feature, name, own, (*parents, nodes.start))
            continue
        classes = {
            (*name, *keys): tuple(map(str, inner["names"]))
            for keys, _, inner in _inside(kind, feature)
            if _type_of(inner) == "ClassLabel" and isinstance(inner.get("names"), list)
        }
        is_permuted = any(tensor_order(level) for level in _levels(field.type))
        yield Leaf(
            _field(name, field.type, feature), kind, own, nodes, parents, classes, is_permuted
        )


def _field(name: FieldName, kind: Any, feature: Any) -> Field:
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _field(name, kind.value_type, feature)
    *lists, items = _levels(kind)
    items, inside = stored_type(items), _inside(kind, feature)
    inner = [(keys, *found) for keys, *both in inside if (found := _meaning(*both))]
    if inner:
        keys, own_kind, dtype = inner[0]
        if keys or (lists and own_kind != Kind.MEDIA):
            return Field(name, Kind.VALUE, json.dumps(inner))
        return Field(name, own_kind, dtype, (ANY_LENGTH,) * len(lists))
    if dtype := _number_dtype(items) or "":
        return Field(name, Kind.NUMBERS, dtype, _shape(lists, feature))
    if lists or is_uuid(kind):
        return Field(name, Kind.VALUE)
    if str(items) in _TEXT_TYPES:
        return Field(name, Kind.TEXT)
    is_binary = str(items) in _BINARY_TYPES or pa.types.is_fixed_size_binary(items)
    return Field(name, Kind.BYTES if is_binary else Kind.VALUE)


def _levels(kind: Any) -> list[Any]:
    """The types of lists from the outermost in, and then that of their items."""
    plain = stored_type(kind)
    return [kind, *_levels(plain.value_type)] if is_list(plain) else [kind]


def _shape(lists: list[Any], feature: Any) -> tuple[int, ...]:
    declared = feature.get("shape") if _type_of(feature) in _ARRAYS else None
    if isinstance(declared, list) and len(declared) == len(lists):
        return tuple(ANY_LENGTH if size is None else int(size) for size in declared)
    return tuple(size for level in lists for size in dimensions(level))


def _number_dtype(kind: Any) -> str | None:
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else None


# The features of `datasets`, which describe a type level by level


def _meaning(kind: Any, feature: Any) -> tuple[str, str] | None:
    """The kind and dtype of a field, if its feature says more than its type."""
    if (media := _MEDIA.get(_type_of(feature))) and _holds_files(kind):
        return Kind.MEDIA, media
    is_json = _type_of(feature) == "Json" and feature.get("decode", True)
    return (Kind.TEXT, "json") if is_json and str(kind) in _TEXT_TYPES else None


def _inside(kind: Any, feature: Any) -> Iterator[tuple[FieldName, Any, Any]]:
    """The keys, type and feature of what is at the bottom of a type's lists and structs."""
    kind = stored_type(kind)
    if is_list(kind) and feature:
        # Older releases wrote a list's feature as a list of one.
        item = feature[0] if isinstance(feature, list) else _as_dict(feature).get("feature")
        yield from _inside(kind.value_type, item)
    elif pa.types.is_struct(kind) and not _meaning(kind, feature):
        for part in kind:
            for keys, inner, own in _inside(part.type, _part(feature, part.name)):
                yield (part.name, *keys), inner, own
    else:
        yield (), kind, feature


def _part(feature: Any, name: str) -> Any:
    """Of a struct. Older releases stored a `Sequence` of a dict as a struct of lists."""
    if _type_of(feature) == "Sequence":
        return [_part(feature.get("feature"), name)]
    return _as_dict(feature).get(name)


def _type_of(feature: Any) -> str:
    return str(_as_dict(feature).get("_type"))


def _holds_files(kind: Any) -> bool:
    if not pa.types.is_struct(kind) or kind.num_fields != 2:
        return False
    parts = {field.name: str(field.type) for field in kind}
    return parts.get("bytes") in _BINARY_TYPES and parts.get("path") in (*_TEXT_TYPES, "null")


def _features(schema: Any) -> dict[str, Any]:
    with suppress(LookupError, TypeError, ValueError, RecursionError):
        return _as_dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def _as_dict(feature: Any) -> dict[str, Any]:
    return feature if isinstance(feature, dict) else {}
