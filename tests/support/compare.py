"""Trees and TensorDicts in forms that `==` can compare."""

import hashlib
import os

import fsspec
import torch
from tensordict import LazyStackedTensorDict, is_tensorclass
from tensordict.utils import is_non_tensor

_STEP = 1 << 22


def _content(read, size):
    if size <= _STEP:
        return read(0, size)
    digest = hashlib.sha1()
    for offset in range(0, size, _STEP):
        digest.update(read(offset, min(_STEP, size - offset)))
    return size, digest.hexdigest()


def on_disk(folder, prefix=""):
    found = {}
    for entry in os.scandir(folder):
        name = prefix + entry.name
        if entry.is_symlink():
            found[name] = "-> " + os.readlink(entry)
        elif entry.is_dir():
            found |= {name: "directory"} | on_disk(entry.path, name + "/")
        elif entry.is_file():
            with open(entry, "rb") as file:
                found[name] = _content(lambda _, size: file.read(size), entry.stat().st_size)
        else:
            found[name] = "special"
    return found


def tree_of(source, view="shards"):
    return fsspec.filesystem("tdfs", source=source, view=view)


class _Node:
    """A path of a tree, with what `stat` says of it."""

    def __init__(self, tree, details):
        self._tree, self._path = tree, details["name"]
        self.size, self.mode, self.mtime = details["size"], details["mode"], details["mtime"]

    def read(self, offset, size):
        return self._tree.cat_file(self._path, offset, offset + size)

    def children(self):
        entries = self._tree.ls(self._path)
        return [(entry["name"].rpartition("/")[2], _Node(self._tree, entry)) for entry in entries]


def node_at(source, path="", view="shards"):
    tree = tree_of(source, view)
    return _Node(tree, tree.info(path))


def in_tree(source, path="", view="shards"):
    """As `on_disk` would give it for a mount."""
    return _walk(tree_of(source, view), path, "")


def _walk(tree, folder, prefix):
    found = {}
    for entry in tree.ls(folder):
        name = prefix + entry["name"].rpartition("/")[2]
        assert name not in found
        if entry["islink"]:
            assert tree.lexists(entry["name"])
            found[name] = "-> " + entry["destination"]
            continue
        assert tree.info(entry["name"]) == entry
        if entry["type"] == "directory":
            found |= {name: "directory"} | _walk(tree, entry["name"], name + "/")
        elif entry["type"] == "file":
            found[name] = _content(_Node(tree, entry).read, entry["size"])
        else:
            found[name] = "special"
    return found


def plain(value):
    """Keys, batch sizes, dtypes, shapes and exact values."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return [plain(part) for part in value.unbind()]
        raw = torch.empty(value.shape, dtype=value.dtype).copy_(value).reshape(-1)
        return value.dtype, tuple(value.shape), bytes(raw.view(torch.uint8).tolist())
    if is_non_tensor(value):
        return repr(value.tolist())
    if is_tensorclass(value):
        return plain(value._tensordict)
    if isinstance(value, LazyStackedTensorDict):
        return "lazy", value.stack_dim, [plain(member) for member in value.tensordicts]
    entries = {key: plain(entry) for key, entry in value.items()}
    return tuple(value.batch_size), value.names, entries
