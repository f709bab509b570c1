"""What the entries of a saved TensorDict mean, and the files that show them."""

import copy
import json
import pickle
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NoReturn

from indexer.content import Content, InMemory, is_content, read_all
from indexer.decoders.arrays import NpyFile, Numbers
from indexer.decoders.base import DecodeOptions, Decoder, Files, Shape, as_json, text_file
from indexer.decoders.dtypes import ITEM_SIZES
from indexer.decoders.tensor_text import TensorText
from indexer.errors import ShardError
from indexer.schema import Field, Kind

# tensordict's own names, which the scanner, the writer and the mount agree on.
LEAF_SUFFIX = ".memmap"
META = "meta.json"
RESERVED_KEYS = ("shape", "device", "_type")  # which its metadata uses for itself


# Every row of a shard is in the one pickle, so it is not loaded again for each.
_load_once = lru_cache(8)(pickle.loads)


class _Tensor(Numbers):
    name = Kind.TENSOR
    kinds = (Kind.TENSOR,)

    def files(self, stored: Any, field: Field) -> Files:
        raw = stored if is_content(stored) else InMemory(stored.tobytes())
        return _tensor_files(raw, field.dtype, field.shape)


class _NestedTensor(Decoder):
    name = Kind.NESTED
    kinds = (Kind.NESTED,)
    gives = "object"
    measures = ("length",)
    is_required = True

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        rank, *dims = field.shape
        shapes = [tuple(dims[start : start + rank]) for start in range(0, len(dims), rank)]
        bounds = accumulate((prod(shape) * ITEM_SIZES[field.dtype] for shape in shapes), initial=0)
        parts = zip(pairwise(bounds), shapes, strict=True)
        return options.nested([options.tensor(value[a:b], field.dtype, s) for (a, b), s in parts])

    def measure(self, name: str, stored: Content, field: Field) -> int:
        return len(field.shape[1:]) // field.shape[0]

    def files(self, stored: Content, field: Field) -> Files:
        return _tensor_files(stored, field.dtype, (stored.size // ITEM_SIZES[field.dtype],))


class _Json(Decoder):
    name = "tensordict-json"
    kinds = (Kind.JSON,)
    is_required = True

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        data = json.loads(value)
        return options.stack(data, field.shape) if field.shape else data

    def files(self, stored: Content, field: Field) -> Files:
        value = json.loads(read_all(stored))
        if isinstance(value, str):
            return {".txt": text_file(value)}
        return {".json": text_file(as_json(value))}


class _Pickled(Decoder):
    name = "tensordict-pickle"
    kinds = (Kind.PICKLE, Kind.PICKLED_DATA, Kind.PICKLED_ROWS)
    gives = "object"
    is_required = needs_row = True

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Any:
        options.check_pickle()
        if field.kind == Kind.PICKLED_ROWS:
            data = copy.deepcopy(_load_once(value)[options.row])
        else:
            data = (
                pickle.loads(value)["data"]
                if field.kind == Kind.PICKLED_DATA
                else pickle.loads(value)
            )
        return options.stack(data, field.shape) if field.shape else data

    def describe(self, field: Field) -> tuple[str, None]:
        return Kind.PICKLE, None

    def files(self, stored: Content, field: Field) -> Files:
        return {".pkl": stored}


class _Lost(Decoder):
    name = Kind.LOST
    kinds = (Kind.LOST,)
    gives = "object"
    is_required = True

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> NoReturn:
        self.to_bytes(value, field)

    def to_bytes(self, value: bytes, field: Field) -> NoReturn:
        raise ShardError(
            f"cannot be read: {field.dtype}",
            field="/".join(field.name),
            remedy="Leave it out with fields=.",
        )

    def describe(self, field: Field) -> tuple[str, None]:
        return Kind.LOST, None

    def files(self, stored: Content, field: Field) -> Files:
        return {}


DECODERS = _Tensor(), _NestedTensor(), _Json(), _Pickled(), _Lost()


def _tensor_files(raw: Content, dtype: str, shape: Shape) -> Files:
    return {
        LEAF_SUFFIX: raw,
        ".npy": NpyFile(raw, dtype, shape),
        ".txt": TensorText(raw, dtype, shape),
    }
