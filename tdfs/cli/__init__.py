"""The `tdfs` command. Each command imports what it needs, so that `--help` loads nothing."""

import gc
import os
import sys

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # imports and listings make many, and few in cycles


def main() -> None:
    # One thread is all that these commands use, and starting OpenBLAS's others takes a while.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from indexer.errors import TdfsError
    from tdfs.cli.commands import app
    from tdfs.cli.terminal import say

    try:
        app(prog_name="tdfs")
    except TdfsError as error:
        say(f"tdfs: {error}")
        sys.exit(1)
    finally:
        gc.freeze()  # spares a last collection over every module
