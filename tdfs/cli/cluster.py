"""Reaching a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from indexer.errors import TdfsError, reason
from indexer.storage.locations import public
from tdfs.cli.terminal import say


@contextmanager
def dask_executor(address: str) -> Iterator[tuple[Executor, int]]:
    """An executor, and how many scans the cluster can run at once."""
    try:
        from distributed import Client
    except ImportError:
        raise TdfsError(
            "--scheduler needs the `dask` extra of tdfs: pip install distributed"
        ) from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TdfsError(f"{public(address)}: no Dask scheduler there: {reason(error)}") from None
    with client:
        threads = sum(client.nthreads().values())
        if not threads:
            say("The cluster has no workers yet; waiting for some.")
        yield client.get_executor(), threads
