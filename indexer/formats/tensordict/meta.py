"""Reading a tree of `meta.json` files, and checking it against the files that are there."""

import json
import re
import stat
from collections.abc import Callable, Iterator
from itertools import count, islice, takewhile
from math import prod
from typing import Any

import numpy as np

from indexer.decoders.dtypes import ITEM_SIZES
from indexer.decoders.signatures import (
    LARGEST_POINTER,
    LFS_CAUSE,
    USUAL_POINTER_SIZES,
    is_lfs_pointer,
)
from indexer.errors import ShardError, damaged
from indexer.formats.archive import Unpacked
from indexer.formats.tensordict import saved
from indexer.formats.tensordict.decoders import LEAF_SUFFIX, META, RESERVED_KEYS
from indexer.formats.tensordict.saved import Saved, Shape
from indexer.limits import MAX_KEY_DEPTH, MAX_METADATA_BYTES, MAX_SHARD_ROWS, MAX_TENSOR_DIMS
from indexer.names import escape_key
from indexer.schema import Kind
from indexer.storage.extents import ShardStream

_NEWEST_VERSION = 1

_DECODER = json.JSONDecoder()
_SEPARATORS = re.compile(r"[\s,:]*")


def is_tensordict_meta(meta: Any) -> bool:
    return isinstance(meta, dict) and str(meta.get("_type")).startswith("<class ")


class MetaReader:
    """Turns one shard's metadata into `Saved` entries."""

    def __init__(
        self, stream: ShardStream, unpacked: Unpacked, passes_crc: Callable[[int], bool]
    ) -> None:
        self._stream, self._passes_crc = stream, passes_crc
        self._listing, self._members = unpacked.listing, unpacked.visible
        self._completed_saves: set[str | None] = {None}

    def has(self, path: str) -> bool:
        member = self._members.get(path)
        return member is not None and not stat.S_ISDIR(self._listing.modes[member])

    def leaf_names(self, folder: str) -> Iterator[str]:
        """The paths of all leaves below `folder`, from there and without their ending."""
        for path in self._members:
            if path.startswith(folder) and path.endswith(LEAF_SUFFIX):
                yield path[len(folder) : -len(LEAF_SUFFIX)]

    def read_json(self, path: str) -> tuple[Any, bytes]:
        offset, size = self._span(path)
        if size > MAX_METADATA_BYTES:
            raise self.unsupported(path, f"is over the limit of {MAX_METADATA_BYTES} bytes")
        if not self._passes_crc(self._members[path]):
            raise self.damaged(path, "fails its CRC")
        raw = self._stream.read(offset, size)
        try:
            return json.loads(raw.decode("utf-8-sig")), raw
        except (ValueError, RecursionError) as error:
            self._refuse_pointer(path)
            raise self.damaged(path, f"is not valid JSON ({error})") from None

    def read_root(self, folder: str) -> saved.Root:
        root = self.read(folder)
        if not isinstance(root, saved.SavedNode | saved.LazyStack):
            raise self.unsupported(
                folder + META, "describes non-tensor data alone, not a TensorDict"
            )
        if root.batch and not 0 <= root.batch[0] <= MAX_SHARD_ROWS:
            cause = (
                f"has batch size {list(root.batch)}, whose first dimension cannot number samples"
            )
            raise self.unsupported(folder + META, cause)
        return root

    def read(self, folder: str, batch: Shape = (), depth: int = 0) -> Saved:
        """What is saved under `folder`, inside a parent whose batch size is `batch`."""
        path = folder + META
        if depth > MAX_KEY_DEPTH:
            raise self.unsupported(path, f"nests deeper than the limit of {MAX_KEY_DEPTH}")
        meta, raw = self.read_json(path)
        if not is_tensordict_meta(meta):
            raise self.damaged(path, "does not say what type it describes")
        version = meta.get("_format_version")
        if isinstance(version, int) and version > _NEWEST_VERSION:
            raise self.unsupported(path, f"has format version {version}; upgrade tdfs to read it")
        if isinstance(completed := meta.get("_completed_save"), str):
            self._completed_saves.add(completed)
        kind = meta["_type"].removesuffix("'>").rpartition(".")[2]
        if kind == "NonTensorStack":
            return self._stacked_values(folder, meta, raw, batch)
        if kind in ("NonTensorData", "MetaData") or meta.get("_is_non_tensor") is True:
            return self._shared_value(folder, meta, raw)
        if kind == "LazyStackedTensorDict":
            return self._lazy_stack(folder, meta, batch, depth)
        if isinstance(meta.get("shape"), list):
            return self._node(folder, meta, batch, depth)
        if self.has(f"{folder}_tensordict/{META}"):
            return self._tensorclass(folder, meta, raw, batch, depth)
        raise self.unsupported(
            path, f"describes a {kind}, which is not read; save a plain TensorDict"
        )

    def damaged(self, path: str, cause: str) -> ShardError:
        member = self._members.get(path)
        offset = 0 if member is None else self._stream.stored_offset(self._listing.offsets[member])
        return damaged(self._stream.name, offset, f"{path} {cause}")

    def unsupported(self, path: str, cause: str) -> ShardError:
        """For a file that may well be intact."""
        return ShardError(f"{path} {cause}", shard=self._stream.name)

    def _refuse_pointer(self, path: str) -> None:
        offset, size = self._span(path)
        if size <= LARGEST_POINTER and is_lfs_pointer(self._stream.read(offset, size)):
            raise self.unsupported(path, f"is {LFS_CAUSE}; run `git lfs pull` where it came from")

    def _node(self, folder: str, meta: dict[str, Any], outer: Shape, depth: int) -> saved.SavedNode:
        batch = self._shape(folder + META, meta["shape"], outer)
        entries = {key: entry for key, entry in meta.items() if isinstance(entry, dict)}
        children: dict[str, Saved] = {}
        for key, name in self._file_names(folder, entries).items():
            if "type" in entries[key]:
                children[key] = self.read(f"{folder}{name}/", batch, depth + 1)
            else:
                children[key] = self.leaf(folder, name, entries[key], batch)
        for key in RESERVED_KEYS:
            if self.has(folder + key + LEAF_SUFFIX) or self.has(f"{folder}{key}/{META}"):
                children[key] = self._lost("tensordict does not save a key of this name properly")
        names = meta.get("_names")
        if not isinstance(names, list):
            names = []
        elif len(names) != len(batch) or not all(isinstance(n, str | None) for n in names):
            raise self.damaged(folder + META, "has dimension names that do not fit its batch size")
        return saved.SavedNode(batch, tuple(names), children)

    def _file_names(self, folder: str, entries: dict[str, Any]) -> dict[str, str]:
        """Nothing records whether keys were escaped, so the files of the whole node decide."""

        def exists(key: str, name: str) -> bool:
            ending = f"/{META}" if "type" in entries[key] else LEAF_SUFFIX
            return self.has(folder + name + ending)

        escaped = {key: escape_key(key) for key in entries}
        taken = set(escaped.values())
        is_legacy = any(
            not exists(key, name)
            and exists(key, key)
            and (key not in taken or not self._is_empty(entries[key]))
            for key, name in escaped.items()
        )
        return {key: key for key in entries} if is_legacy else escaped

    @staticmethod
    def _is_empty(entry: dict[str, Any]) -> bool:
        return isinstance(entry.get("shape"), list) and 0 in entry["shape"]

    def leaf(self, folder: str, name: str, entry: dict[str, Any], batch: Shape) -> Saved:
        path = folder + name + LEAF_SUFFIX
        dtype = str(entry.get("dtype")).removeprefix("torch.")
        if dtype not in ITEM_SIZES:
            raise self.unsupported(path, f"has the unknown dtype {dtype[:50]}")
        if not entry.get("is_nested"):
            shape = self._shape(path, entry.get("shape"), batch)
            return saved.SavedTensor(dtype, shape, self._values(path, dtype, shape), path)
        table_path = f"{folder}{name}.shape{LEAF_SUFFIX}"
        table_shape = self._shape(table_path, entry.get("shape"), batch[:1])
        if len(table_shape) != 2 or not 0 < prod(table_shape) < MAX_METADATA_BYTES // 8:
            raise self.damaged(table_path, "is not a table of shapes")
        at = self._values(table_path, "int64", table_shape)
        table = np.frombuffer(self._stream.read(at, 8 * prod(table_shape)), "<i8")
        shapes = [self._shape(path, row, batch[1:]) for row in table.reshape(table_shape).tolist()]
        offset = self._values(path, dtype, (sum(map(prod, shapes)),))
        saved_table = saved.SavedTensor("int64", table_shape, at, table_path)
        return saved.SavedNestedTensor(dtype, shapes, offset, path, saved_table)

    def _values(self, path: str, dtype: str, shape: Shape) -> int:
        needed = prod(shape) * ITEM_SIZES[dtype]
        if not needed:
            return 0  # an empty tensor has no file
        offset, size = self._span(path)
        if size != needed or size in USUAL_POINTER_SIZES:
            self._refuse_pointer(path)
        if size < needed:
            raise self.damaged(path, f"has {size} bytes, but {dtype} {list(shape)} needs {needed}")
        return offset

    def _lazy_stack(self, folder: str, meta: dict[str, Any], outer: Shape, depth: int) -> Saved:
        found = [self.read(member, (), depth + 1) for member in self._stacked_folders(folder, meta)]
        members = [
            member for member in found if isinstance(member, saved.SavedNode | saved.LazyStack)
        ]
        dim, name = meta.get("stack_dim"), meta.get("stack_dim_name")
        ranks = {len(member.batch) for member in members}
        if len(members) != len(found) or len(ranks) != 1 or dim not in range(ranks.pop() + 1):
            raise self.damaged(folder + META, "describes a stack that its members do not fit")
        stack = saved.LazyStack(int(dim or 0), name if isinstance(name, str) else None, members)
        if stack.batch[: len(outer)] != outer:
            cause = f"has batch size {list(stack.batch)} in a parent of {list(outer)}"
            raise self.damaged(folder + META, cause)
        return stack

    def _stacked_folders(self, folder: str, meta: dict[str, Any]) -> Iterator[str]:
        """Saved over a longer stack, tensordict 0.16 leaves the old members and records a length.

        Like tensordict, this believes the length only if the save that wrote it was completed.
        """
        numbered = (f"{folder}{n}/" for n in count())
        length, save = meta.get("num_members"), meta.get("save_id")
        is_completed = isinstance(save, str | None) and save in self._completed_saves
        if is_completed and type(length) is int and 0 < length <= MAX_SHARD_ROWS:
            return islice(numbered, length)
        found = list(takewhile(lambda member: self.has(member + META), numbered))
        if not found or any(f"{folder}{len(found) + n}" in self._members for n in range(8)):
            raise self.damaged(f"{folder}{len(found)}/{META}", "is missing")
        return iter(found)

    def _tensorclass(
        self, folder: str, meta: dict[str, Any], raw: bytes, batch: Shape, depth: int
    ) -> Saved:
        content = self.read(f"{folder}_tensordict/", batch, depth + 1)
        if isinstance(content, saved.SavedNode):  # older writers keep non-tensor fields out here
            for key, value in meta.items():
                if value is not None and not key.startswith("_"):
                    content.children[key] = self._json_value(folder + META, raw, key)
            if self.has(f"{folder}other.pickle"):
                content.children["other.pickle"] = self._lost("it holds a class's pickled fields")
        return content

    def _shared_value(self, folder: str, meta: dict[str, Any], raw: bytes) -> Saved:
        if "data" in meta:
            return self._json_value(folder + META, raw, "data")
        return saved.SharedValue(Kind.PICKLED_DATA, *self._span(f"{folder}other.pickle"))

    def _json_value(self, path: str, raw: bytes, key: str) -> Saved:
        start, end = json_members(raw.decode("latin-1"))[key]
        return saved.SharedValue(Kind.JSON, self._span(path)[0] + start, end - start)

    def _stacked_values(self, folder: str, meta: dict[str, Any], raw: bytes, batch: Shape) -> Saved:
        data = meta.get("data")
        if isinstance(data, str):
            return saved.StackedValues(batch, *self._span(folder + data), rows=None)
        if not isinstance(data, list) or batch[:1] not in ((), (len(data),)):
            raise self.damaged(folder + META, f"does not hold a value for each of {list(batch)}")
        base, text = self._span(folder + META)[0], raw.decode("latin-1")
        start, end = json_members(text)["data"]
        rows = [(base + low, high - low) for low, high in json_items(text, start)]
        return saved.StackedValues(batch, base + start, end - start, rows)

    def _lost(self, cause: str) -> Saved:
        self._listing.oddities["keys that tensordict saved without their dtype and shape"] += 1
        return saved.Lost(cause)

    def _shape(self, path: str, value: Any, batch: Shape) -> Shape:
        if (
            not isinstance(value, list)
            or len(value) > MAX_TENSOR_DIMS
            or not all(type(dim) is int and dim >= 0 for dim in value)
            or prod(filter(None, value)) >> 56
        ):
            raise self.damaged(path, f"has an impossible shape, {str(value)[:100]}")
        if tuple(value[: len(batch)]) != batch:
            raise self.damaged(path, f"has shape {value} in a batch of {list(batch)}")
        return tuple(value)

    def _span(self, path: str) -> tuple[int, int]:
        if not self.has(path):
            raise self.damaged(path, "is missing")
        member = self._members[path]
        return self._listing.offsets[member], self._listing.sizes[member]


def json_items(text: str, start: int) -> Iterator[tuple[int, int]]:
    """Start and end of each item of the valid array or object at `start`. Keys are items too.

    The text is bytes decoded as Latin-1, which makes every position a byte offset.
    """
    position = start + 1
    while True:
        match = _SEPARATORS.match(text, position)
        position = match.end() if match else position
        if text[position] in "]}":
            return
        _, end = _DECODER.raw_decode(text, position)
        yield position, end
        position = end


def json_members(text: str) -> dict[str, tuple[int, int]]:
    """Start and end of each value of the top-level object."""
    spans = list(json_items(text, text.index("{")))
    return {
        json.loads(text[start:end].encode("latin-1")): value
        for (start, end), value in zip(spans[::2], spans[1::2], strict=True)
    }
