"""Datasets as they are published: attached tables, joins, bad samples and uneven batches."""

import json
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads, shuffled_batches

_PER_SHARD = 10_000
_KEY_DIGITS = 9
# Each step is a process of its own, so that its peak memory is its own.
_PROBE = """
import json, sys, time
from itertools import islice
from pathlib import Path
import tdfs

def peak():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1000

def first_batch(**options):
    loader = tdfs.make_loader(dataset, batch_size=256, **options)
    next(iter(loader))
    return loader

step, folder, path = sys.argv[1:]
work = {
    "Indexing": lambda: tdfs.build_index(f"{folder}/*.tar", output=path, jobs=1),
    "Attaching a table": lambda: tdfs.Index(path).attach(f"{folder}/*.parquet"),
    "Adding a column": lambda: tdfs.Index(path).attach(columns={"text": "txt"}),
    "Joining": lambda: dataset.join(dataset, prefix="other_"),
    "First bucketed batch": lambda: first_batch(bucket_by="aspect"),
    "First limited batch": lambda: first_batch(batch_limit={"duration": 60}),
}[step]
needs_torch = step.startswith(("Join", "First"))
dataset = tdfs.IndexedShardDataset(path) if needs_torch else None
before, start = peak() if needs_torch else 0, time.perf_counter()
loader = work()
seconds = time.perf_counter() - start
found = {f"{step}, s": seconds, f"{step}, peak memory, MB": max(peak() - before, 1)}
if step == "First limited batch":
    durations = dataset.column("duration")
    batches = [durations[[int(key) for key in batch["__key__"]]] for batch in islice(loader, 1000)]
    padded = sum(len(batch) * batch.max() for batch in batches)
    found["Padding in 1,000 limited batches, %"] = 100 - 100 * sum(map(sum, batches)) / padded
print(json.dumps(found))
"""
_STEPS = (
    "Indexing",
    "Attaching a table",
    "Adding a column",
    "Joining",
    "First bucketed batch",
    "First limited batch",
)


def views(workloads: Workloads) -> Rows:
    index = tdfs.build_index(workloads.small(), output=workloads.scratch("views") / "index.sqlite")
    dataset = partial(tdfs.IndexedShardDataset, index)
    left, right, whole = (
        dataset(fields=["cls", "json"]),
        dataset(fields=["jpg"], decode=False),
        dataset(fields=["cls", "json"]),
    )
    joined, guarded = left.join(right), whole.on_error("replace")
    batches = shuffled_batches(len(index))

    def epoch(*datasets: tdfs.IndexedShardDataset) -> Measure:
        return timed(lambda: [len(data[batch]) for batch in batches for data in datasets])

    def apart() -> Measure:
        require_equal(list(joined[batches[0]]["jpg"]), list(right[batches[0]]["jpg"]), "the join")
        return epoch(left, right)

    peer = Peer("its two sides read separately", apart, "floors", pairs=9)
    yield Row("A join's batches of 256, samples", epoch(joined), [peer], len(index))
    peer = Peer("the same without", partial(epoch, whole), "floors", pairs=15)
    yield Row("Batches of 256 under `on_error`, samples", epoch(guarded), [peer], len(index))


def attach(workloads: Workloads) -> Rows:
    """Samples of three members, as img2dataset writes them."""
    folder = _scraped(workloads, 100, ("jpg", "txt", "json"))
    path = workloads.scratch("attach") / "index.sqlite"

    def indexing() -> float:
        path.unlink(missing_ok=True)
        return _probe("Indexing", folder, path)["Indexing, s"]

    def attaching() -> float:
        indexing()  # since a table that is attached already would cost nothing
        return _probe("Attaching a table", folder, path)["Attaching a table, s"]

    peer = Peer("indexing those samples", lambda: indexing, "floors")
    yield Row("Attaching a million Parquet rows of 5 columns", attaching, [peer], pairs=3)


def columns(workloads: Workloads) -> Rows:
    def costs(shards: int) -> Measure:
        folder = _scraped(workloads, shards, ("txt",))

        def measure() -> dict[str, float]:
            path = workloads.scratch("columns") / "index.sqlite"
            return {k: v for step in _STEPS for k, v in _probe(step, folder, path).items()}

        return measure

    peer = Peer("10 million", partial(costs, 1000), "columns")
    yield Row("1 million samples", costs(100), [peer], pairs=1)


def _probe(step: str, folder: Path, index: Path) -> dict[str, float]:
    command = [sys.executable, "-c", _PROBE, step, folder, index]
    return json.loads(subprocess.check_output(command))


def _scraped(workloads: Workloads, shards: int, fields: tuple[str, ...]) -> Path:
    count = workloads.sized(shards)
    write = partial(_write, shards=count, fields=fields)
    return workloads.made(f"scraped-{count}-{len(fields)}", write)[0].parent


def _write(folder: Path, shards: int, fields: tuple[str, ...]) -> None:
    """Tars of empty members, each beside a Parquet file of its samples in another order."""
    generator = np.random.default_rng(0)
    first = [tarfile.TarInfo(f"{0:0{_KEY_DIGITS}}.{field}").tobuf() for field in fields]
    template = np.frombuffer(b"".join(first), np.uint8).reshape(len(fields), -1)
    for shard in range(shards):
        numbers = np.arange(shard * _PER_SHARD, (shard + 1) * _PER_SHARD)
        headers = np.tile(template, (_PER_SHARD, 1, 1))
        headers[..., :_KEY_DIGITS] = _digits(numbers, 10, _KEY_DIGITS)[:, None]
        headers[..., 148:156] = ord(" ")
        headers[..., 148:154] = _digits(headers.sum(axis=2), 8, 6)
        (folder / f"shard-{shard:05}.tar").write_bytes(headers.tobytes() + bytes(1024))
        shuffled = generator.permutation(numbers).tolist()
        table = {
            "key": [f"{number:0{_KEY_DIGITS}}" for number in shuffled],
            "caption": [f"a photograph of the thing numbered {number}" for number in shuffled],
            "score": generator.random(_PER_SHARD),
            "width": generator.integers(200, 2000, _PER_SHARD),
            "aspect": generator.integers(12, size=_PER_SHARD),
            "duration": generator.uniform(1, 30, _PER_SHARD),
        }
        pq.write_table(pa.table(table), folder / f"shard-{shard:05}.parquet")


def _digits(numbers: np.ndarray, base: int, count: int) -> np.ndarray:
    return numbers[..., None].astype(np.int64) // base ** np.arange(count)[::-1] % base + ord("0")
