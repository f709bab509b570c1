"""Trees and TensorDicts in forms that `==` can compare."""

import hashlib
import os

import torch
from tensordict import LazyStackedTensorDict, is_tensorclass
from tensordict.utils import is_non_tensor

from tdfs import Index
from tdfs.mounting.tree import Tree
from tdfs.mounting.tree.nodes import Directory, File, Symlink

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


def node_at(source, path="", view="shards"):
    return Tree(Index(source), view).find(path)


def in_tree(source, path="", view="shards"):
    return _walk(node_at(source, path, view), "")


def _walk(directory, prefix):
    found = {}
    for name, node in directory.children():
        path = prefix + name
        assert path not in found
        looked_up = directory.child(name)
        assert (type(looked_up), looked_up.size) == (type(node), node.size)
        if isinstance(node, Symlink):
            found[path] = "-> " + node.text
        elif isinstance(node, Directory):
            found |= {path: "directory"} | _walk(node, path + "/")
        elif isinstance(node, File):
            looked_up.open()
            found[path] = _content(looked_up.read, node.size)
        else:
            found[path] = "special"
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
