"""The `tdfs` command. Each command imports what it needs, so that `--help` loads nothing."""

import os
import sys


def main() -> None:
    # One thread is all that these commands use, and starting OpenBLAS's others takes a while.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from indexer.errors import TdfsError
    from tdfs.cli.commands import app
    from tdfs.cli.terminal import say

    try:
        app(prog_name="tdfs")
    except TdfsError as error:
        say(f"tdfs: {error}")
        sys.exit(1)
