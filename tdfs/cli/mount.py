"""`tdfs mount` and `tdfs unmount`."""

import logging
import os
from typing import TYPE_CHECKING

import click

from tdfs.cli import completion, options
from tdfs.cli.terminal import say

if TYPE_CHECKING:
    from tdfs.mounting.tree import TreeView


class _MountCommand(options.SourceCommand):
    """Lets `--watch` go without its number, where Click would take SOURCE for that."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--watch" not in args:
            return super().parse_args(ctx, args)
        from tdfs.mounting.mount import WATCH_SECONDS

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
    from tdfs.mounting import daemon
    from tdfs.mounting import mount as mounting

    try:
        seconds = mounting.watch_seconds(watch)
    except ValueError as error:
        raise click.UsageError(f"--{error}") from None
    path = mounting.check_request([source], mountpoint, watches=bool(seconds), kernel=kernel)
    index = options.open_source(source, root)
    job = daemon.Job(index, view, path, where, seconds, allow_other, kernel)
    mounting.make_mountpoint(path, index)
    del index  # a watching mount lets its first build go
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
