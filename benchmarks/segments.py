"""An index in segments, written by a Dask cluster of two processes, at two sizes."""

import tarfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tdfs
from benchmarks.harness import Peer, Row, Rows, require_equal
from benchmarks.reading import epoch
from benchmarks.scale import hard_links
from benchmarks.workloads import Workloads, shuffled_batches

_SHARD_SAMPLES = 10_000


def _write_shard(folder: Path) -> None:
    with (folder / "shard.tar").open("wb") as file:
        for number in range(_SHARD_SAMPLES):
            file.write(tarfile.TarInfo(f"{number:09}.bin").tobuf(tarfile.USTAR_FORMAT))
        file.write(bytes(1024))


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _costs(workloads: Workloads, source: Path, shards: int) -> dict[str, float]:
    from distributed import Client, LocalCluster

    folder = workloads.scratch("segments")
    (data := folder / "data").mkdir()
    hard_links(data, source, shards)
    each = shards * _SHARD_SAMPLES // 25
    build = partial(tdfs.build_index, data, output=folder / "index", segment_samples=each)
    options: dict[str, Any] = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as c,
    ):
        busy = time.thread_time()  # the scheduler has a thread of its own here
        found = {"Indexing, s": _seconds(partial(build, executor=c.get_executor(), jobs=2))}
        found["Of that, the coordinator's time, s"] = time.thread_time() - busy
    manifest = folder / "index/manifest.sqlite"
    found["The manifest, MB"] = manifest.stat().st_size / 1e6
    found["The segments, MB"] = (
        sum(f.stat().st_size for f in folder.glob("index/*.segments/*")) / 1e6
    )
    (data / "shard-last.tar").write_bytes(source.read_bytes())
    found["Adding one shard, with the listing, s"] = _seconds(build)
    found["Opening it and reading a sample, ms"] = 1000 * _seconds(
        lambda: tdfs.Index(manifest).read([7])
    )
    return found


def segments(workloads: Workloads) -> Rows:
    (source,) = workloads.made("empty-members", _write_shard)
    large = Peer(
        "100 million",
        lambda: partial(_costs, workloads, source, workloads.sized(10_000)),
        "segments",
    )
    yield Row(
        "10 million samples",
        partial(_costs, workloads, source, workloads.sized(1000)),
        [large],
        pairs=1,
    )


def passes(workloads: Workloads) -> Rows:
    """Batches, and a second `where`, `split` and `join`, over a million samples."""
    count = workloads.sized(1_000_000) // 25 * 25
    shards = workloads.made(f"keyed-{count}", partial(_write_keyed, count=count))
    folder = workloads.scratch("passes")
    whole = tdfs.build_index(shards, output=folder / "whole.sqlite")
    parts = tdfs.build_index(shards, output=folder / "parts", segment_samples=count // 25)
    batches = shuffled_batches(count, 256)[:100]
    require_equal(parts.read(batches[0]), whole.read(batches[0]), "a batch")
    peer = Peer("one file", lambda: epoch(whole.read, batches), "floors")
    work = "`Index.read` over 25 segments, shuffled batches of 256, samples"
    yield Row(work, epoch(parts.read, batches), [peer], 256 * len(batches))

    def views() -> None:
        dataset = tdfs.IndexedShardDataset(parts.path)
        (
            dataset.where("key LIKE '%7'"),
            dataset.split(a=0.9, b=0.1),
            dataset.join(dataset, prefix="r"),
        )

    first = _seconds(views)
    peer = Peer("the first time", lambda: lambda: first, "floors")
    yield Row(
        "`where`, `split` and `join` of a million samples, again", partial(_seconds, views), [peer]
    )


def _write_keyed(folder: Path, count: int) -> None:
    for shard in range(25):
        with (folder / f"shard-{shard:02}.tar").open("wb") as file:
            for number in range(shard * count // 25, (shard + 1) * count // 25):
                header = tarfile.TarInfo(f"{number:09}.bin")
                header.size = 512
                file.write(header.tobuf(tarfile.USTAR_FORMAT) + bytes(512))
            file.write(bytes(1024))
