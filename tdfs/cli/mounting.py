"""`tdfs mount` and `unmount`."""

import logging
from typing import Annotated

import typer

from tdfs.cli.options import Root, Source, View, ViewName, open_source
from tdfs.cli.terminal import say

Mountpoint = Annotated[str, typer.Argument(metavar="MOUNTPOINT")]


def mount(
    source: Source,
    mountpoint: Mountpoint,
    view: View = ViewName.shards,
    foreground: Annotated[
        bool, typer.Option("-f", "--foreground", help="Stay, and unmount on Ctrl-C.")
    ] = False,
    root: Root = None,
) -> None:
    """Mount shards as a read-only folder, indexing them first if need be."""
    from tdfs.fs import daemon, libfuse, mounting

    library = libfuse.find_library()
    path = mounting.check_mountpoint(mountpoint, [source])
    catalog = open_source(source, root)
    mounting.make_mountpoint(path, catalog)
    if foreground:
        logging.getLogger().addHandler(_Say())
        ready = f"Mounted at {path}. Ctrl-C unmounts."
        daemon.serve(catalog, view.value, str(path), library, lambda: say(ready))
    else:
        mounting.start_daemon(catalog, view.value, path, library)
        say(f"Mounted at {path}. Read errors are explained in {mounting.log_path(path)}")


def unmount(
    mountpoint: Mountpoint,
    lazy: Annotated[
        bool, typer.Option("--lazy", help="Detach now, even if files are still open.")
    ] = False,
) -> None:
    """Unmount, or clear a mount whose process has died."""
    from tdfs.fs import mounting

    mounting.unmount(mountpoint, lazy=lazy)


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))
