"""A sample as the fields of a TensorDict, each with its bytes."""

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from indexer import limits
from indexer.codecs import values as parsers
from indexer.formats.tensordict.meta import LEAF_SUFFIX, META
from indexer.layout import KEY_FIELD, Encoding, Field
from indexer.names import escape_key
from tdfs.data.images import EXTENSIONS as IMAGE_EXTENSIONS
from tdfs.writing import images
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
    check_depth,
    is_torch,
    settle,
    to_json,
)

Path: TypeAlias = tuple[str | int, ...]

_RESERVED_KEYS = ("shape", "device", "_type")
_ALLOW_PICKLE = "allow_pickle=True (--allow-pickle)"


class Row(NamedTuple):
    """Parents come before their children, and keys in sorted order."""

    fields: tuple[Field, ...]
    data: tuple[bytes, ...]
    rank: int  # of its batch size


def row_of(sample: Sample, *, allow_pickle: bool) -> Row:
    content = sample.content
    if sample.key is not None and isinstance(content, Node):
        children = {**content.children, KEY_FIELD: Opaque(sample.key)}
        content = Node(children, content.batch, content.dim_names)
    fields, data = zip(*_cells((), content, allow_pickle), strict=True)
    return Row(fields, data, _rank(content))


def _rank(value: Node | Stack) -> int:
    return len(value.batch) if isinstance(value, Node) else 1 + _rank(value.members[0])


def _cells(path: Path, value: Any, allow_pickle: bool) -> Iterator[tuple[Field, bytes]]:
    with blaming(path):
        check_depth(path)
        match _without_files(settle(value), allow_pickle):
            case Node() as node:
                yield Field(path, Encoding.NODE, "", node.batch, node.dim_names), b""
                for key in sorted(node.children):
                    cells = list(_cells((*path, key), node.children[key], allow_pickle))
                    with blaming((*path, key)):
                        _check_key(key, *cells[0], node)
                    yield from cells
            case Stack(members, dim, dim_name):
                yield Field(path, Encoding.STACK, "", (dim,), (dim_name,)), b""
                for number, member in enumerate(members):
                    yield from _cells((*path, number), member, allow_pickle)
            case Tensor(dtype, shape, data):
                if len(shape) >= limits.TENSOR_DIMS:
                    raise ValueError(f"it has {limits.TENSOR_DIMS} dimensions or more")
                yield Field(path, Encoding.TENSOR, dtype, shape), data
            case NestedTensor(dtype, table, data):
                yield Field(path, Encoding.NESTED, dtype, table), data
            case Opaque() as opaque:
                encoding, data = _non_tensor(opaque, allow_pickle)
                yield Field(path, encoding, "", opaque.batch), data


def _without_files(value: Settled, allow_pickle: bool) -> Settled:
    """Files and images become what the Dataset would decode from them."""
    if isinstance(value, Opaque) and images.is_image(value.value):
        return settle(images.pixels(value.value))
    if not isinstance(value, Encoded):
        return value
    field = Field((f".{value.extension.lower()}",), Encoding.FILE)
    if parsers.extension(field) in IMAGE_EXTENSIONS:
        data = parsers.gunzip(value.data) if parsers.is_gzipped(field) else value.data
        return settle(images.pixels(data))
    decoded = _decode(field, value.data, allow_pickle)
    return settle(decoded) if is_torch(decoded) or hasattr(decoded, "dtype") else Opaque(decoded)


def _decode(field: Field, data: bytes, allow_pickle: bool) -> Any:
    from tdfs.data.decoding import Decoder

    parse = Decoder(True, allow_pickle).for_field(field, field.name).parse
    try:
        return parse(data) if parse else data
    except parsers.PickleNeededError:
        raise ValueError(
            f"it holds a pickle, which can run any code. If you trust it, pass {_ALLOW_PICKLE}."
        ) from None


def _non_tensor(opaque: Opaque, allow_pickle: bool) -> tuple[Encoding, bytes]:
    try:
        return Encoding.JSON, to_json(opaque.value)
    except TypeError as error:
        if not allow_pickle:
            raise TypeError(
                f"{error}, so a .tdz would have to pickle it. Make it a tensor, write a tar, or "
                f"pass {_ALLOW_PICKLE}."
            ) from None
    if opaque.batch:
        return Encoding.PICKLE, pickle.dumps(opaque.value)
    return Encoding.PICKLED_DATA, pickle.dumps({"data": opaque.value})


def _check_key(key: str, field: Field, data: bytes, parent: Node) -> None:
    if key in _RESERVED_KEYS or (key == "_names" and parent.dim_names):
        raise ValueError("tensordict keeps this name for its own metadata; rename the field")
    is_folder = field.encoding not in (Encoding.TENSOR, Encoding.NESTED)
    stem = key.removesuffix(LEAF_SUFFIX)
    if (is_folder and (key == META or (stem != key and stem in parent.children))) or (
        field.encoding is Encoding.NESTED and f"{key}.shape" in parent.children
    ):
        raise ValueError("a .tdz needs this name for another file; rename the field")
    path = "/".join(escape_key(str(step)) for step in field.path)
    if len(path.encode()) > limits.PATH_BYTES // 2:
        raise ValueError(f"its name is over the limit of {limits.PATH_BYTES // 2} bytes")
    limit = limits.METADATA_BYTES // 2 if field.encoding is Encoding.JSON else limits.FIELD_BYTES
    if len(data) > limit:
        raise ValueError(f"it is over the limit of {limit} bytes")
