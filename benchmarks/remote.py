"""Shards on an HTTP server in another process, which waits 20 ms before each answer."""

import asyncio
import http.client
import multiprocessing
import socket
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

from aiohttp import web

import tdfs
from benchmarks.commands import TDFS
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal
from benchmarks.reading import epoch
from benchmarks.workloads import Workloads, shuffled_batches

_DELAY_SECONDS = 0.02


def remote(workloads: Workloads) -> Rows:
    shards, batches = workloads.small(), shuffled_batches(workloads.small_samples, 64)[:4]
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        port = listener.getsockname()[1]
        server = multiprocessing.Process(target=_serve, args=(listener, shards[0].parent))
        server.start()
    try:
        index = tdfs.build_index([f"http://127.0.0.1:{port}/{shard.name}" for shard in shards])

        def one_after_another() -> Measure:
            peer = _OneAfterAnother(index, port)
            require_equal(index.read(batches[0]), peer.read(batches[0]), "samples")
            return epoch(peer.read, batches)

        yield Row(
            "HTTP with 20 ms a request, shuffled batches of 64, empty cache",
            epoch(index.read, batches, before=_clear_cache),
            [Peer("one request after another", one_after_another, pairs=3, warm_up=False)],
        )
    finally:
        server.terminate()
        server.join()


def _clear_cache() -> None:
    subprocess.run([*TDFS, "cache", "clear"], capture_output=True, check=True)


class _OneAfterAnother:
    """One range request for each sample, on a connection that stays open."""

    def __init__(self, index: tdfs.Index, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        self._samples: dict[int, list[tuple[str, str, int, int]]] = {}
        with closing(sqlite3.connect(index.path)) as database:
            query = "SELECT shard, path, offset, size FROM members"
            for url, path, offset, size in database.execute(query):
                key, _, field = path.partition(".")
                self._samples.setdefault(int(key), []).append((url, field, offset, offset + size))

    def read(self, batch: list[int]) -> list[dict[str, bytes]]:
        return [self._sample(self._samples[number]) for number in batch]

    def _sample(self, members: list[tuple[str, str, int, int]]) -> dict[str, bytes]:
        (url, _, first, _), last = members[0], members[-1][3]
        headers = {"Range": f"bytes={first}-{last - 1}"}
        self._connection.request("GET", "/" + url.rpartition("/")[2], headers=headers)
        body = self._connection.getresponse().read()
        return {field: body[start - first : end - first] for _, field, start, end in members}


def _serve(listener: socket.socket, folder: Path) -> None:
    async def answer(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(_DELAY_SECONDS)
        return web.FileResponse(folder / request.match_info["name"])

    application = web.Application()
    application.router.add_get("/{name}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None)
