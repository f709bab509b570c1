"""What the shell offers for an argument when Tab is pressed. Nothing here builds an index."""

import os
import re
from itertools import islice
from typing import TYPE_CHECKING

import click

import indexer
from indexer.errors import TdfsError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_MOST_ENTRIES_SEARCHED = 10_000
_NEEDS_NO_QUOTES = re.compile(r"[\w@%+,./-]+")  # bash puts a completion on the line as it is

# These are not `click.Path`, which also checks the value, and so would hang on a stuck mount.


def paths(ctx: click.Context, param: click.Parameter, typed: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(typed, type="file")]


def folders(ctx: click.Context, param: click.Parameter, typed: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(typed, type="dir")]


def tree_paths(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """Paths in the tree of the command's SOURCE, if that is local and has been indexed."""
    from tdfs.mounting.nodes import Directory, as_directory
    from tdfs.mounting.tree import Tree

    folder, slash, start = typed.rpartition("/")
    source = os.path.expanduser(ctx.params.get("source") or "")
    try:
        snapshot = indexer.Indexer(source, root=ctx.params.get("root")).at_hand()
        if snapshot is None:
            return []
        tree = Tree(snapshot, ctx.params.get("view") or "shards")
        entries = islice(as_directory(tree.find(folder)).children(), _MOST_ENTRIES_SEARCHED)
        found = [
            folder + slash + name + "/" * isinstance(node, Directory)
            for name, node in entries
            if name.startswith(start)
        ]
    except (TdfsError, OSError):  # the command itself will say what is wrong
        return []
    return list(filter(_NEEDS_NO_QUOTES.fullmatch, found))
