"""The tree as a read-only fsspec filesystem, which fsspec finds by its entry point."""

import errno
import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NoReturn

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from fsspec.utils import tokenize

from indexer import Index, Source, StorageOptions
from indexer.errors import SourceError
from tdfs.mounting.nodes import Directory, File, Node, PathError, Symlink
from tdfs.mounting.tree import Tree, TreeView, check_view

_READ_AHEAD = 256 << 10  # fsspec's 5 MiB would be copied anew for each line that is read
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/]*@|\?[^/=]*=.*")


class TdfsFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """What a mount would show of one build of an index. The arguments are those of `mount`.

    A path that leads nowhere raises what Python's `open` would. A changed or damaged shard raises
    tdfs's own errors, which fsspec does not take for an empty folder as it does an OSError.
    """

    protocol = "tdfs"
    cachable = False  # or fsspec would hand out an old build after the source has changed

    def __init__(
        self,
        source: Source | Index | None = None,
        *,
        view: TreeView = "shards",
        root: str | os.PathLike[str] | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        super().__init__()
        if source is None:
            raise SourceError(
                "a tdfs:// path does not say which shards it is in",
                remedy="Pass source=..., which pandas takes as storage_options={'source': ...}",
            )
        check_view(view)
        self._index = Index(source, root=root, storage_options=storage_options)
        self._tree = Tree(self._index, view)

    def __reduce__(self) -> tuple[Callable[[], "TdfsFileSystem"], tuple[()]]:
        """The copy shows the same build, from any working directory."""
        return partial(type(self), self._index, view=self._tree.view), ()

    def to_dict(self, *, include_password: bool = True) -> dict[str, Any]:
        """Each store has its own names for secrets, so its options are left out as a whole."""
        described: dict[str, Any] = super().to_dict(include_password=include_password)
        if include_password:
            return described
        return {k: _without_secrets(v) for k, v in described.items() if k != "storage_options"}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TdfsFileSystem) and self.fsid == other.fsid

    def __hash__(self) -> int:
        return hash(self.fsid)

    def __dask_tokenize__(self) -> str:
        return self.fsid

    @property
    def fsid(self) -> str:
        return f"tdfs-{self._tree.snapshot.build_id}-{self._tree.view}"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        stripped = super()._strip_protocol(path)
        return stripped.lstrip("/") if isinstance(stripped, str) else stripped

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        """Of what the path leads to. For a link, `islink` and `destination` say so."""
        path = self._strip_protocol(path)
        node = self._find(path, follow_last=False)
        return _details(path, node, self._find(path) if isinstance(node, Symlink) else node)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        node = self._find(path)
        if not isinstance(node, Directory):
            return [self.info(path) if detail else path]
        entries = ((posixpath.join(path, name), child) for name, child in node.children())
        return [self._entry(name, child) if detail else name for name, child in entries]

    # fsspec's own answer False to any error, even that of an index that is gone.

    def exists(self, path: str, **_: Any) -> bool:
        return self._node_at(path) is not None

    def lexists(self, path: str, **_: Any) -> bool:
        return self._node_at(path, follow_last=False) is not None

    def isfile(self, path: str) -> bool:
        return isinstance(self._node_at(path), File)

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def ukey(self, path: str) -> str:
        """For caches. A member's size and time may stay the same when its shard is rewritten."""
        return str(tokenize(self.fsid, self.info(path)))

    def checksum(self, path: str) -> int:
        return int(self.ukey(path), 16)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        return _read(self._file(self._strip_protocol(path)), start, end)

    def _open(
        self, path: str, mode: str = "rb", block_size: int | None = None, **options: Any
    ) -> "_OpenFile":
        if mode != "rb":
            self._refuse(path)
        return _OpenFile(self, path, self._file(path), block_size or _READ_AHEAD, options)

    def _refuse(self, path: str, *_: Any, **__: Any) -> NoReturn:
        raise _error(errno.EROFS, path)

    mkdir = makedirs = rmdir = rm_file = cp_file = touch = _refuse

    def _find(self, path: str, *, follow_last: bool = True) -> Node:
        try:
            return self._tree.find(path, follow_last=follow_last)
        except PathError as error:  # OSError picks the subclass for the number
            raise OSError(error.errno, error.strerror, path) from None

    def _node_at(self, path: str, *, follow_last: bool = True) -> Node | None:
        with suppress(PathError):
            return self._tree.find(self._strip_protocol(path), follow_last=follow_last)
        return None

    def _file(self, path: str) -> File:
        node = self._find(path)
        if not isinstance(node, File):
            raise _error(errno.EISDIR if isinstance(node, Directory) else errno.EACCES, path)
        node.open()
        return node

    def _entry(self, path: str, node: Node) -> dict[str, Any]:
        """Only a link to a file is followed here, so that no walk goes in circles."""
        target = self._node_at(path) if isinstance(node, Symlink) else node
        return _details(path, node, target if isinstance(target, File) else node)


class _OpenFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file of the tree, with fsspec's buffering."""

    def __init__(
        self, fs: TdfsFileSystem, path: str, file: File, block_size: int, options: dict[str, Any]
    ) -> None:
        self._file = file
        super().__init__(fs, path, "rb", block_size, **{**options, "size": file.size})

    def _fetch_range(self, start: int, end: int) -> bytes:
        return _read(self._file, start, end)


def _without_secrets(argument: Any) -> Any:
    """A URL may hold a password or a signature."""
    if isinstance(argument, list):
        return list(map(_without_secrets, argument))
    is_url = isinstance(argument, str) and "://" in argument
    return _LOGIN_OR_QUERY.sub("", argument) if is_url else argument


def _read(file: File, start: int | None, end: int | None) -> bytes:
    """As a slice of its bytes."""
    span = range(file.size)[start:end]
    return file.read(span.start, len(span)) if span else b""


def _details(path: str, node: Node, target: Node) -> dict[str, Any]:
    kinds = {Directory: "directory", File: "file", Symlink: "link", Node: "other"}
    return {
        "name": path,
        "type": next(name for kind, name in kinds.items() if isinstance(target, kind)),
        "size": target.size,
        "mode": target.mode,
        "mtime": target.mtime,
        "islink": isinstance(node, Symlink),
        **({"destination": node.text} if isinstance(node, Symlink) else {}),
    }


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)
