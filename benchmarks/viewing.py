"""The viewer over 10 million samples, beside the same viewer over 10,000."""

import subprocess
import time
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import tdfs
from benchmarks.commands import TDFS
from benchmarks.harness import Peer, Row, Rows, require_equal
from benchmarks.scale import hard_links
from benchmarks.workloads import Workloads

_PAGES = {
    "first page": "samples",
    "last page": f"samples?page={10**9}",
    "last shuffled page": f"samples?seed=1&page={10**9}",
    "last page under `cls >= 0`": f"samples?where=cls>=0&page={10**9}",
    "last page under `size > 0`": f"samples?where=size>0&page={10**9}",
    "last page under `key LIKE '%7%'`": f"samples?where=key+LIKE+'%257%25'&page={10**9}",
}


def viewer(workloads: Workloads) -> Rows:
    (source,) = workloads.small(1, workloads.sized(10_000))
    shards, scratch = workloads.sized(1000), workloads.scratch("viewer")
    links = workloads.made(f"linked-{shards}", lambda to: hard_links(to, source, shards))
    large, small = scratch / "large.sqlite", scratch / "small.sqlite"
    tdfs.build_index(links, output=large, columns={"cls": "cls"}).close()
    tdfs.build_index(source, output=small, columns={"cls": "cls"}).close()
    for page, path in _PAGES.items():
        few = partial(_seconds_for, small, path)
        peer = Peer("that of 10,000 samples", lambda few=few: few, "floors")
        work = f"The viewer's {page}, of 10 million samples"
        yield Row(work, partial(_seconds_for, large, path), [peer], pairs=3)


def _seconds_for(index: Path, path: str) -> float:
    """From a new server, which has nothing ready, until every card is there."""
    command, get = [*TDFS, "serve", index, "--port", "0"], build_opener(ProxyHandler({})).open
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            address, start = server.stdout.readline().decode().strip(), time.perf_counter()
            root, token = address.split("?")
            address = f"{root}{path}{'&' if '?' in path else '?'}{token}"
            while b"data-late" in (page := get(address).read()):
                pass
            require_equal(b'class="card"' in page, True, "whether a page has samples")
            return time.perf_counter() - start
        finally:
            server.terminate()
