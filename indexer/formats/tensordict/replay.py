"""What a TorchRL replay buffer's `dumps` leaves: a storage at full capacity, and its valid length.

The default checkpointer's layouts are read. The others are refused by name, because their rows
are not the buffer's steps.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from math import prod
from typing import Any

from indexer.errors import ShardError, SourceError, StaleShardError
from indexer.formats.base import ScanStream, read_side_file
from indexer.formats.offset_tables import Ring
from indexer.formats.tensordict import saved
from indexer.formats.tensordict.decoders import LEAF_SUFFIX, META
from indexer.formats.tensordict.meta import MetaReader
from indexer.limits import MAX_KEY_DEPTH, MAX_SHARD_ROWS
from indexer.storage.listing import SourcePath

METADATA = "storage_metadata.json"
_BUFFER_METADATA = "buffer_metadata.json"
_COMPACT_KEYS = ("shift", "is_full")  # which the Flat and Nested checkpointers add
_NOT_READ = (
    "which is not read; load it with TorchRL, and dump it from a LazyTensorStorage or "
    "LazyMemmapStorage with the default checkpointer"
)


def is_storage_without_meta(folder: SourcePath) -> bool:
    """Whether it is the storage of a pytree, an empty one, or one in HDF5."""
    if not (folder / METADATA).exists():
        return _is_hdf5(folder)
    has_leaves = any(child.name.endswith(LEAF_SUFFIX) for child in folder.children())
    return has_leaves or "is_pytree" in _side_json(folder / METADATA)


def refuse_unread_folder(stream: ScanStream) -> None:
    folder = stream.path
    if folder.name == "compressed_data" and (folder.parent / "data_indices.json").exists():
        raise ShardError(f"a TorchRL CompressedListStorage, {_NOT_READ}", shard=stream.name)
    if not (folder / META).exists() and _is_hdf5(folder):
        raise ShardError(f"a TorchRL H5StorageCheckpointer dump, {_NOT_READ}", shard=stream.name)


def refuse_whole_dump(reader: MetaReader, top: str) -> None:
    if reader.has(top + _BUFFER_METADATA) and not reader.has(top + META):
        cause = "belongs to a whole TorchRL dump, which is read only as a folder; unzip it"
        raise reader.unsupported(top + _BUFFER_METADATA, cause)


def read_storage(reader: MetaReader, top: str, stream: ScanStream) -> tuple[saved.Root, int, Ring]:
    """What is saved, how many of its rows hold data, and how those run in time."""
    path = top + METADATA
    metadata = reader.read_json(path)[0]
    length = metadata.get("len") if isinstance(metadata, dict) else None
    if type(length) is not int or length < 0:
        raise reader.damaged(path, "does not give the length of a TorchRL storage")
    root: saved.Root
    if metadata.get("is_pytree"):
        root, shape = _pytree(reader, top, metadata.get("metadata"))
    elif not length and not reader.has(top + META):
        return saved.SavedNode((0,), (), {}), 0, Ring(1, 0)
    else:
        root = reader.read_root(top)
        shape = root.batch
        if not shape or all(reader.has(f"{top}{key}/{META}") for key in _COMPACT_KEYS):
            cause = "is of a TorchRL FlatStorageCheckpointer or NestedStorageCheckpointer dump"
            raise reader.unsupported(path, f"{cause}, {_NOT_READ}")
    choices = set(_row_counts(length, shape))
    if not choices:
        raise reader.damaged(path, "does not give a length that fits the TorchRL storage")
    writer = _writer_state(stream.path)
    if len(choices) > 1:
        choices = _fitting_the_writer(choices, length, shape[0], writer)
    if len(choices) != 1:
        raise reader.unsupported(
            path,
            f"gives the length {length}, which counts rows or steps depending on the TorchRL "
            "storage's ndim. Only the writer/ folder of ReplayBuffer.dumps tells which; keep it "
            "beside storage/, or save storage[:] as a .tdz",
        )
    rows = choices.pop()
    ndim = next(n for n in range(1, len(shape) + 1) if rows * (prod(shape[1:n]) or 1) == length)
    return root, rows, Ring(ndim, _oldest_row(writer, rows) if rows == shape[0] else 0)


def _oldest_row(writer: dict[str, Any], rows: int) -> int:
    """Of a full storage. A writer that ranks its rows has a cursor too, but goes in no circle."""
    cursor = writer.get("cursor")
    return cursor if type(cursor) is int and 0 < cursor < rows and "rank_key" not in writer else 0


def _row_counts(length: int, shape: saved.Shape) -> Iterator[int]:
    """The length counts the elements of the first `ndim` dimensions, and `ndim` is not saved."""
    for ndim in range(1, len(shape) + 1):
        rows, rest = divmod(length, prod(shape[1:ndim]) or 1)
        if not rest and 0 <= rows <= shape[0]:
            yield rows


def _fitting_the_writer(
    choices: set[int], length: int, capacity: int, writer: dict[str, Any]
) -> set[int]:
    """The cursor stands after the last valid row, until the storage is full."""
    cursor, written = writer.get("cursor"), writer.get("write_count")
    if type(cursor) is not int:
        return choices
    fitting = choices & {cursor, capacity}
    if len(fitting) > 1 and type(written) is int:
        return {capacity if written > length else cursor}
    return fitting


def _writer_state(storage: SourcePath) -> dict[str, Any]:
    if storage.name.isdecimal():  # a member of an ensemble
        return _side_json(storage.parent.parent / f"writer/{storage.name}/metadata.json")
    return _side_json(storage.parent / "writer/metadata.json")


def _pytree(reader: MetaReader, top: str, entries: Any) -> tuple[saved.SavedNode, saved.Shape]:
    """A storage of tensors, dicts or tuples, and the leading dimensions that its leaves share."""
    unfit = reader.damaged(top + METADATA, "does not describe the tensors of a TorchRL storage")
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise unfit
    # Keys are joined with dots, and may hold dots of their own. Only the files' paths tell.
    paths = {name.replace("/", "."): name for name in reader.leaf_names(top)}
    described = {paths.get(name) or str(name): entry for name, entry in entries.items()}
    leaves = {name: reader.leaf(top, name, entry, ()) for name, entry in described.items()}
    shapes = (leaf.shape if isinstance(leaf, saved.SavedTensor) else () for leaf in leaves.values())
    agreed = takewhile(lambda dims: len(set(dims)) == 1, zip(*shapes, strict=False))
    shared = tuple(dims[0] for dims in agreed)
    if not shared or shared[0] > MAX_SHARD_ROWS:
        raise unfit
    root = saved.SavedNode(shared[:1], (), {})
    for name, leaf in leaves.items():
        *parents, key = name.split("/")
        node = root
        for parent in parents:
            child = node.children.setdefault(parent, saved.SavedNode(root.batch, (), {}))
            if not isinstance(child, saved.SavedNode) or len(parents) > MAX_KEY_DEPTH:
                raise unfit
            node = child
        node.children[key] = leaf
    return root, shared


def _is_hdf5(folder: SourcePath) -> bool:
    storage = folder.parent if folder.name.isdecimal() else folder
    is_dumped = storage.name == "storage" and (storage.parent / _BUFFER_METADATA).exists()
    return is_dumped and any(child.name.endswith((".h5", ".hdf5")) for child in folder.children())


def _side_json(path: SourcePath) -> dict[str, Any]:
    """Empty if there is no such JSON object."""
    with suppress(ShardError, StaleShardError, SourceError, ValueError, RecursionError):
        if path.exists() and isinstance(found := json.loads(read_side_file(path.open())), dict):
            return found
    return {}
