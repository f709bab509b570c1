"""A stored sample, as its shard's fields and bytes, made ready to be written again."""

import pickle
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from indexer.codecs import values as parsers
from indexer.codecs.mds_values import FILE_EXTENSIONS, LIST_ITEMS, split_list
from indexer.layout import KEY_FIELD, Encoding, Field, FieldName
from tdfs.data import images
from tdfs.data.naming import check_distinct, nested_names
from tdfs.writing.errors import blaming
from tdfs.writing.values import (
    Encoded,
    NestedTensor,
    Node,
    Opaque,
    Sample,
    Settled,
    Stack,
    Tensor,
    settle,
)


class StoredSamples:
    """With `nested`, dotted fields are renamed as the Dataset would rename them."""

    def __init__(self, *, nested: bool, allow_pickle: bool) -> None:
        self._nested, self._allow_pickle = nested, allow_pickle
        self._unpickle_rows = lru_cache(8)(pickle.loads)  # one pickle holds a whole shard's rows

    def sample(
        self,
        fields: tuple[Field, ...],
        data: Iterable[bytes],
        *,
        key: str | None,
        number: int,
        row: int = 0,
    ) -> Sample:
        renamed = _nested_names(fields) if self._nested else {}
        branches: dict[tuple[str | int, ...], Any] = {(): Node()}
        for field, raw in zip(fields, data, strict=True):
            with blaming(field.path):
                value = self._value(field, raw, row)
            _attach(branches, renamed.get(field.name, field.path), value)
        content = branches[()]
        kept = content.children.get(KEY_FIELD) if isinstance(content, Node) else None
        if isinstance(kept, Opaque) and isinstance(kept.value, str):
            key = content.children.pop(KEY_FIELD).value
        return Sample(content, key, number, is_copy=True)

    def _value(self, field: Field, raw: bytes, row: int) -> Settled:
        match field.encoding:
            case Encoding.FILE:
                name = field.name[0]
                stem = name[:-3] if name.lower().endswith(".gz") else name
                return Encoded(raw, name[stem.rfind(".") + 1 :])
            case Encoding.MDS:
                return _mds_value(field, raw)
            case Encoding.TENSOR:
                return Tensor(field.dtype, field.shape, raw)
            case Encoding.NESTED:
                return NestedTensor(field.dtype, field.shape, raw)
            case Encoding.NODE:
                return Node({}, field.shape, field.dim_names)
            case Encoding.STACK:
                return Stack([], field.shape[0], field.dim_names[0])
        return Opaque(self._non_tensor(field, raw, row), field.shape)

    def _non_tensor(self, field: Field, raw: bytes, row: int) -> Any:
        if parse := parsers.parser(field):
            return parse(raw)
        if not self._allow_pickle:
            raise ValueError(
                "it holds a pickle, which can run any code. Pass --allow-pickle if you trust the "
                "shard, or choose other fields with --field."
            )
        if field.encoding is Encoding.PICKLED_ROWS:
            return self._unpickle_rows(raw)[row]
        value = pickle.loads(raw)
        return value["data"] if field.encoding is Encoding.PICKLED_DATA else value


def _attach(
    branches: dict[tuple[str | int, ...], Any], path: tuple[str | int, ...], value: Settled
) -> None:
    if isinstance(value, Node | Stack):
        branches[path] = value
    if not path:
        return
    if path[:-1] not in branches:
        _attach(branches, path[:-1], Node())
    parent = branches[path[:-1]]
    if isinstance(path[-1], int):
        parent.members.append(value)
    else:
        parent.children[path[-1]] = value


def _mds_value(field: Field, raw: bytes) -> Settled:
    encoding = field.dtype
    if encoding in FILE_EXTENSIONS:
        return Encoded(raw, FILE_EXTENSIONS[encoding])
    if encoding in LIST_ITEMS:
        items = enumerate(split_list(encoding, raw))
        item = field._replace(dtype=LIST_ITEMS[encoding])
        children = {str(number): _mds_value(item, data) for number, data in items}
        return Node(children) if children else Opaque([])
    if encoding == "pil":
        return Opaque(images.from_mds_pixels(raw))
    parse = parsers.parser(field)
    value = parse(raw) if parse else raw
    if isinstance(value, Decimal):
        return Opaque(str(value))
    return settle(value) if hasattr(value, "dtype") else Opaque(value)


@lru_cache(1024)
def _nested_names(fields: tuple[Field, ...]) -> dict[FieldName, FieldName]:
    names = nested_names(fields)
    check_distinct(names)
    return names
