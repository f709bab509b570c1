"""`tdfs ls` and `tdfs cat`, which show the mount's tree without FUSE."""

import stat
import sys
import time
from typing import TYPE_CHECKING

import click

import indexer
from indexer.errors import TdfsError, reason
from indexer.names import natural_key
from tdfs.cli import completion, options
from tdfs.cli.terminal import emit

if TYPE_CHECKING:
    from tdfs.mounting.nodes import Directory, Node
    from tdfs.mounting.tree import TreeView

_CHUNK = 1 << 20


@click.command(cls=options.SourceCommand)
@click.argument("path", default="", shell_complete=completion.tree_paths)
@click.option("-l", "long", is_flag=True, help="Show mode, size and time.")
@click.option("-R", "recursive", is_flag=True, help="List everything below, by path.")
@options.view
@options.root
def ls(
    source: str, path: str, long: bool, recursive: bool, view: "TreeView", root: str | None
) -> None:
    """List what the mount would show, with no FUSE needed."""
    from tdfs.mounting.nodes import Directory

    node = _resolve(source, path, view, root, follow_last=False)
    pending = _entries(node, "") if isinstance(node, Directory) else [(path, node)]
    while pending:
        name, node = pending.pop()
        emit(_details(name, node) if long else name)
        if recursive and isinstance(node, Directory):
            pending += _entries(node, f"{name}/")


@click.command(cls=options.SourceCommand)
@click.argument("path", shell_complete=completion.tree_paths)
@options.view
@options.root
def cat(source: str, path: str, view: "TreeView", root: str | None) -> None:
    """Print a file that the mount would show, with no FUSE needed."""
    from tdfs.mounting.nodes import Directory, File

    file = _resolve(source, path, view, root, follow_last=True)
    if not isinstance(file, File):
        kind = "a directory; `tdfs ls` lists it" if isinstance(file, Directory) else "not a file"
        raise TdfsError(f"{path or '/'}: is {kind}")
    file.open()
    for offset in range(0, file.size, _CHUNK):
        sys.stdout.buffer.write(file.read(offset, min(_CHUNK, file.size - offset)))
    sys.stdout.buffer.flush()


def _resolve(
    source: str, path: str, view: "TreeView", root: str | None, follow_last: bool
) -> "Node":
    from tdfs.mounting.tree import Tree

    tree = Tree(options.open_source(source, root), view)
    try:
        return tree.find(path, follow_last=follow_last)
    except OSError as error:
        raise TdfsError(
            f"{path}: {reason(error)}, in the {view} view of {indexer.public(source)}"
        ) from None


def _entries(directory: "Directory", prefix: str) -> list[tuple[str, "Node"]]:
    """Last first, for popping."""
    entries = sorted(directory.children(), key=lambda entry: natural_key(entry[0]), reverse=True)
    return [(prefix + name, node) for name, node in entries]


def _details(name: str, node: "Node") -> str:
    from tdfs.mounting.nodes import Symlink

    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(node.mtime))
    target = f" -> {node.text}" if isinstance(node, Symlink) else ""
    return f"{stat.filemode(node.mode)} {node.size:>12} {when} {name}{target}"
