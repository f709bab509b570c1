"""Showing how far long work has come."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

_SECONDS_BETWEEN_LINES = 60


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, once there is progress to report. A log gets a line each minute."""
    with ExitStack() as stack:
        update: Callable[[int, int], None] | None = None
        last_line = time.monotonic()

        def report(done: int, total: int) -> None:
            nonlocal update, last_line
            if _is_terminal(sys.stderr):
                update = update or stack.enter_context(_rich_bar(label))
                update(done, total)
            elif time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                print(f"{label}: {done:,} of {total:,}", file=sys.stderr)

        yield report


@contextmanager
def _rich_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        label, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(label)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
