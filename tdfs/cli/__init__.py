"""The `tdfs` command. Each command imports what it needs, so that `--help` loads nothing."""

import errno
import gc
import os
import sys
import warnings

import click

from indexer.errors import TdfsError
from tdfs.cli import (
    attach,
    cache,
    demo,
    index,
    info,
    locate,
    ls,
    mount,
    pack,
    show,
    sql,
    stats,
    verify,
)
from tdfs.cli.terminal import say

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # imports and listings make many, and few in cycles
_INTERRUPTED = 130


def main() -> None:
    # One thread is all that these commands use, and starting OpenBLAS's others takes a while.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        status = _run()
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EPIPE):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        if error.errno != errno.EPIPE:
            say(f"tdfs: cannot write the output: {error.strerror}")
        status = 1
    gc.freeze()  # spares a last collection over every module
    sys.exit(status)


def _run() -> int:
    try:
        return app(prog_name="tdfs", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        return _INTERRUPTED
    except TdfsError as error:
        say(f"tdfs: {error}")
        return 1


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tdfs", message="tdfs %(version)s")
def app() -> None:
    """Index shards of training data where they lie; then browse, mount or train on them."""


for _command in (
    index.index,
    attach.attach,
    mount.mount,
    mount.unmount,
    ls.ls,
    ls.cat,
    info.info,
    show.show,
    show.serve,
    stats.stats,
    locate.locate,
    sql.sql,
    pack.pack,
    verify.verify,
    index.merge,
    cache.cache,
    demo.demo,
):
    app.add_command(_command)
