"""`tdfs mount` and `unmount`."""

import logging
from typing import TYPE_CHECKING

import click

from tdfs.cli import options
from tdfs.cli.terminal import say

if TYPE_CHECKING:
    from tdfs.tree import TreeView


@click.command(cls=options.SourceCommand)
@click.argument("mountpoint")
@options.view
@click.option("-f", "--foreground", is_flag=True, help="Stay, and unmount on Ctrl-C.")
@options.root
def mount(
    source: str, mountpoint: str, view: "TreeView", foreground: bool, root: str | None
) -> None:
    """Mount shards as a read-only folder, indexing them if need be."""
    from tdfs.fuse import bindings, daemon, mounting

    library = bindings.find_library()
    path = mounting.check_mountpoint(mountpoint, [source])
    index = options.open_source(source, root)
    mounting.make_mountpoint(path, index)
    job = daemon.Job(index, view, path, library)
    if foreground:
        logging.getLogger().addHandler(_Say())
        ready = f"Mounted at {path}. Ctrl-C unmounts."
        daemon.serve(job, lambda: say(ready))
    else:
        mounting.start_daemon(job, daemon.fork)
        say(f"Mounted at {path}. Read errors are explained in {mounting.log_path(path)}")


@click.command()
@click.argument("mountpoint")
@click.option("--lazy", is_flag=True, help="Detach now, even if files are still open.")
def unmount(mountpoint: str, lazy: bool) -> None:
    """Unmount, or clear a mount whose process has died."""
    from tdfs.fuse import mounting

    mounting.unmount(mountpoint, lazy=lazy)


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))
