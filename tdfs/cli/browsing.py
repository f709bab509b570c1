"""The commands that show the tree: `tdfs mount` and `unmount`, and `ls` and `cat` without FUSE."""

import logging
import os
import stat
import sys
import time
from typing import TYPE_CHECKING

import click

from indexer import TdfsError, natural_key, public, reason
from tdfs.cli import completion, options
from tdfs.cli.terminal import emit, say

if TYPE_CHECKING:
    from tdfs.mounting.tree import TreeView
    from tdfs.mounting.tree.nodes import Directory, Node

_CHUNK = 1 << 20


class _MountCommand(options.SourceCommand):
    """Lets `--watch` go without its number, where Click would take SOURCE for that."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--watch" not in args:
            return super().parse_args(ctx, args)
        from tdfs.mounting.fuse.job import WATCH_SECONDS

        place = args.index("--watch") + 1
        following = args[place] if place < len(args) else ""
        if _is_number(following):
            return super().parse_args(ctx, args)
        extra = super().parse_args(ctx, [*args[:place], str(WATCH_SECONDS), *args[place:]])
        is_stray = following and not following.startswith("-") and not os.path.exists(following)
        if extra and is_stray and not ctx.resilient_parsing:  # which it is while completing
            ctx.fail(f"--watch takes a number of seconds, not {following!r}.")
        return extra


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


@click.command(cls=_MountCommand)
@click.argument("mountpoint", shell_complete=completion.folders)
@options.view
@click.option(
    "--watch",
    type=float,
    metavar="[SECONDS]",
    shell_complete=completion.paths,  # since SOURCE may follow it
    help="Show new shards as they come, looking this often. Default: 5.",
)
@click.option("--where", metavar="SQL", help="Show only the files of these samples.")
@click.option("--allow-other", is_flag=True, help="Let other users read it, as modes allow.")
@click.option("--kernel", is_flag=True, help="Let the kernel's EROFS serve it. Faster; needs root.")
@click.option("-f", "--foreground", is_flag=True, help="Stay, and unmount on Ctrl-C.")
@options.root
def mount(
    source: str,
    mountpoint: str,
    view: "TreeView",
    watch: float | None,
    where: str | None,
    allow_other: bool,
    kernel: bool,
    foreground: bool,
    root: str | None,
) -> None:
    """Mount shards as a read-only folder, indexing them if need be."""
    from tdfs.mounting import mount as mounting
    from tdfs.mounting.fuse import daemon
    from tdfs.mounting.fuse.job import Job, watch_seconds

    try:
        seconds = watch_seconds(watch)
    except ValueError as error:
        raise click.UsageError(f"--{error}") from None
    library = mounting.check_machine(watches=bool(seconds), allow_other=allow_other, kernel=kernel)
    path = mounting.check_mountpoint(mountpoint, [source])
    job = Job(
        options.open_source(source, root), view, path, library, where, seconds, allow_other, kernel
    )
    mounting.make_mountpoint(path, job.source)
    if foreground:
        logging.getLogger().addHandler(_Say())
        ready = f"Mounted at {path}. Ctrl-C unmounts."
        daemon.serve(job, lambda: say(ready))
    else:
        mounting.start_daemon(job, daemon.fork)
        say(f"Mounted at {path}. Read errors are explained in {mounting.log_path(path)}")


@click.command()
@click.argument("mountpoint", shell_complete=completion.folders)
@click.option("--lazy", is_flag=True, help="Detach now, even if files are still open.")
def unmount(mountpoint: str, lazy: bool) -> None:
    """Unmount, or clear a mount whose process has died."""
    from tdfs.mounting import mount as mounting

    mounting.unmount(mountpoint, lazy=lazy)


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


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
    from tdfs.mounting.tree.nodes import Directory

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
    from tdfs.mounting.tree.nodes import Directory, File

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
            f"{path}: {reason(error)}, in the {view} view of {public(source)}"
        ) from None


def _entries(directory: "Directory", prefix: str) -> list[tuple[str, "Node"]]:
    """Last first, for popping."""
    entries = sorted(directory.children(), key=lambda entry: natural_key(entry[0]), reverse=True)
    return [(prefix + name, node) for name, node in entries]


def _details(name: str, node: "Node") -> str:
    from tdfs.mounting.tree.nodes import Symlink

    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(node.mtime))
    target = f" -> {node.text}" if isinstance(node, Symlink) else ""
    return f"{stat.filemode(node.mode)} {node.size:>12} {when} {name}{target}"
