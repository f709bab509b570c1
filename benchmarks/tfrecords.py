"""Shuffled batches of 64 records from TFRecord: images as bytes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal
from benchmarks.reading import epoch
from benchmarks.rows import BATCH, jpegs
from benchmarks.workloads import Workloads, shuffled_batches

_FEW_SHARDS, _MANY_SHARDS = 4, 256


def _write_tfrecords(folder: Path, workloads: Workloads, shards: int) -> None:
    from tests.support.tfrecords import example, write_records

    images = jpegs(workloads)
    for shard, rows in enumerate(np.array_split(np.arange(len(images)), min(shards, len(images)))):
        features = ({"image": [images[row]], "label": [row % 1000]} for row in rows.tolist())
        write_records(folder / f"shard-{shard:03}.tfrecord", map(example, features))


def _write_tars(folder: Path, workloads: Workloads, shards: int) -> None:
    images = jpegs(workloads)
    for shard, rows in enumerate(np.array_split(np.arange(len(images)), min(shards, len(images)))):
        with tdfs.ShardWriter(folder / f"shard-{shard:03}.tar") as writer:
            for row in rows.tolist():
                writer.write({"__key__": f"{row:09}", "jpg": images[row], "cls": row % 1000})
    (folder / "tdfs.sqlite").unlink()  # which two checkouts must not share


def _images(workloads: Workloads, shards: int, work: str) -> Row:
    def index_of(kind: str, write: Callable[[Path, Workloads, int], None]) -> tdfs.Index:
        name = f"jpegs-{kind}-{shards}"
        return tdfs.build_index(workloads.made(name, lambda to: write(to, workloads, shards)))

    index = index_of("tfrecord", _write_tfrecords)
    batches = shuffled_batches(len(index), BATCH)

    def in_tars() -> Measure:
        theirs = index_of("tar", _write_tars)
        require_equal(
            [sample["image"] for sample in index.read(batches[0])],
            [sample["jpg"] for sample in theirs.read(batches[0])],
            "the images",
        )
        return epoch(theirs.read, batches)

    return Row(work, epoch(index.read, batches), [Peer("tdfs on tars", in_tars)], len(index))


def tfrecord(workloads: Workloads) -> Rows:
    yield _images(workloads, _FEW_SHARDS, "80 KB JPEGs in TFRecord, samples")
    yield _images(workloads, _MANY_SHARDS, "80 KB JPEGs in 256 TFRecord shards, samples")
