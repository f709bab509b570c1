"""Nodes by their paths as the kernel gives them: absolute, tidy, and through no symbolic link."""

from collections.abc import Iterator

from indexer.names import to_bytes, to_text
from tdfs.fs.nodes import Directory, Node
from tdfs.fs.tree import as_directory, child_of

_MOST_REMEMBERED = 65_536


class Paths(dict[bytes, Node]):
    """Holds the recent ones, since a file is listed, opened and read by its path each time."""

    def __init__(self, top: Directory) -> None:
        super().__init__()
        self._top = top

    def __missing__(self, path: bytes) -> Node:
        names, known = [], path
        while (node := self._top if known == b"/" else self.get(known)) is None:
            names.append(known.rpartition(b"/")[2])
            known = parent_of(known)
        for name in reversed(names):
            node, known = child_of(node, to_text(name)), known.rstrip(b"/") + b"/" + name
            self._make_room()
            self[known] = node
        return node

    def entries(self, path: bytes) -> Iterator[tuple[bytes, Node]]:
        yield b".", self[path]
        yield b"..", self[parent_of(path)]
        prefix = path.rstrip(b"/") + b"/"
        for text, node in as_directory(self[path]).children():
            name = to_bytes(text)
            self._make_room()
            self[prefix + name] = node
            yield name, node

    def _make_room(self) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()


def parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] or b"/"
