"""The fields that an Arrow schema gives, with what Hugging Face's features say of them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import pyarrow as pa

from indexer.limits import MAX_KEY_DEPTH
from indexer.schema import FieldName

# What a file of each feature is called if its first bytes do not tell.
_MEDIA = {"Image": "img", "Audio": "bin", "Video": "bin", "Pdf": "pdf"}


class Leaf(NamedTuple):
    """A column, or a part of a struct, that is one field of a sample."""

    name: FieldName
    places: tuple[int, ...]  # its column's, and then its own in each struct on the way
    columns: range  # those of a Parquet file that store it
    media: str = ""  # for a struct of `bytes` and `path`: the extension of last resort
    classes: tuple[str, ...] = ()
    lists_images: bool = False

    def within(self, column: Any, *, is_pruned: bool = False) -> Any:
        """Its part of its column's array. A pruned one has nothing else in its structs."""
        for place in self.places[1:]:
            column = stored(column).flatten()[0 if is_pruned else place]
        return column


def leaves_of(schema: Any) -> list[Leaf]:
    return list(_leaves(list(schema), _features(schema), Leaf((), (), range(0))))


def stored(array: Any) -> Any:
    """Without extension types, which pyarrow knows or not by what else has been imported."""
    return stored(array.storage) if isinstance(array.type, pa.BaseExtensionType) else array


def stored_type(kind: Any) -> Any:
    return stored_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def _leaves(fields: list[Any], features: dict[str, Any], parent: Leaf) -> Iterator[Leaf]:
    if len(parent.name) >= MAX_KEY_DEPTH:
        raise pa.ArrowNotImplementedError(f"structs nest deeper than the limit of {MAX_KEY_DEPTH}")
    taken, first = set[str](), parent.columns.start
    for place, field in enumerate(fields):
        names = (field.name + (f"~{number}" if number > 1 else "") for number in count(1))
        taken.add(name := next(name for name in names if name not in taken))
        kind, feature = stored_type(field.type), _as_dict(features.get(field.name))
        columns = range(first, first := first + _width(kind))
        leaf = Leaf((*parent.name, name), (*parent.places, place), columns)
        if not pa.types.is_struct(kind):
            yield leaf._replace(
                classes=_classes(feature),
                lists_images=_lists_images(kind, features.get(field.name)),
            )
        elif (media := _MEDIA.get(str(feature.get("_type")))) and _holds_files(kind):
            yield leaf._replace(media=media)
        else:
            yield from _leaves(list(kind), feature, leaf)


def _width(kind: Any) -> int:
    kind = stored_type(kind)
    return sum(_width(kind.field(n).type) for n in range(kind.num_fields)) or 1


def _holds_files(struct: Any) -> bool:
    kinds = {field.name: str(field.type) for field in struct}
    return len(struct) == 2 and "binary" in kinds.get("bytes", "") and "path" in kinds


def _lists_images(kind: Any, feature: Any) -> bool:
    """Older releases of `datasets` wrote a list's feature as a list of one."""
    item = feature[0] if isinstance(feature, list) and feature else _as_dict(feature).get("feature")
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    has_structs = is_list and pa.types.is_struct(kind.value_type)
    return has_structs and _as_dict(item).get("_type") == "Image" and _holds_files(kind.value_type)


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
