"""The files that tensordict saves some fields as."""

import json
import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TypeAlias

from indexer.formats.tensordict.meta import LEAF_SUFFIX, META
from indexer.layout import Encoding, Field
from indexer.names import escape_key

Chunks: TypeAlias = Iterable[bytes]

_STACKED_PICKLE = "pickle.pkl"
_MODULES = {
    "TensorDict": "_td",
    "LazyStackedTensorDict": "_lazy",
    "NonTensorStack": "tensorclass",
    "NonTensorData": "tensorclass",
}


def saved_files(cells: Iterable[tuple[Field, Chunks]], top: str) -> Iterator[tuple[str, Chunks]]:
    """Path and content of each file under the folder `top`. Parents precede their children."""
    metas: dict[tuple[str | int, ...], tuple[str, dict[str, Any]]] = {}
    for field, chunks in cells:
        path = top + "/".join(escape_key(str(step)) for step in field.path)
        if field.path and isinstance(key := field.path[-1], str):
            metas[field.path[:-1]][1][key] = _entry(field)
        if field.is_branch:
            metas[field.path] = f"{path}/" if field.path else top, _branch_meta(field)
        elif field.encoding in (Encoding.TENSOR, Encoding.NESTED):
            yield from _tensor_files(path, field, chunks)
        else:
            yield from _non_tensor_files(f"{path}/", field, chunks)
    for folder, meta in metas.values():
        yield folder + META, [json.dumps(meta).encode()]


def _class_of(field: Field) -> str:
    if field.is_branch:
        return "TensorDict" if field.encoding is Encoding.NODE else "LazyStackedTensorDict"
    return "NonTensorStack" if field.shape else "NonTensorData"


def _type_meta(field: Field) -> dict[str, Any]:
    name = _class_of(field)
    return {"_type": f"<class 'tensordict.{_MODULES[name]}.{name}'>"}


def _entry(field: Field) -> dict[str, Any]:
    """What the parent's metadata says of the field."""
    if field.encoding not in (Encoding.TENSOR, Encoding.NESTED):
        return {"type": _class_of(field)}
    shape, is_nested = field.shape, field.encoding is Encoding.NESTED
    if is_nested:
        shape = (len(shape) - 1) // shape[0], shape[0]
    dtype = f"torch.{field.dtype}"
    return {"device": "cpu", "shape": shape, "dtype": dtype, "is_nested": is_nested}


def _branch_meta(field: Field) -> dict[str, Any]:
    meta = _type_meta(field)
    if field.encoding is Encoding.STACK:
        return meta | {"stack_dim": field.shape[0], "stack_dim_name": field.dim_names[0]}
    names = {"_names": field.dim_names} if any(field.dim_names) else {}
    return meta | {"shape": field.shape, "device": "cpu", **names}


def _tensor_files(path: str, field: Field, chunks: Chunks) -> Iterator[tuple[str, Chunks]]:
    if field.encoding is Encoding.NESTED:
        table = field.shape[1:]
        yield f"{path}.shape{LEAF_SUFFIX}", [struct.pack(f"<{len(table)}q", *table)]
    if field.encoding is Encoding.NESTED or 0 not in field.shape:
        yield path + LEAF_SUFFIX, chunks


def _non_tensor_files(folder: str, field: Field, chunks: Chunks) -> Iterator[tuple[str, Chunks]]:
    meta = _type_meta(field)
    if field.shape:
        meta |= {"stack_dim": 0, "device": None}
    else:
        meta |= {"_metadata": None, "_is_non_tensor": True}
    if field.encoding is Encoding.JSON:
        opening = json.dumps(meta).removesuffix("}") + ', "data": '
        yield folder + META, chain([opening.encode()], chunks, [b"}"])
        return
    if field.shape:
        meta["data"] = _STACKED_PICKLE
    yield folder + META, [json.dumps(meta).encode()]
    yield folder + (_STACKED_PICKLE if field.shape else "other.pickle"), chunks
