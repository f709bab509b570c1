"""Parquet and Arrow files, and their rows as pyarrow reads them."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tdfs import IndexedShardDataset

NOON = dt.datetime(2024, 2, 29, 12, 0, 0, 7)
COLUMNS = {
    **{name: pa.array([1, None, 0, 100], name) for name in ("int8", "uint16", "int32", "uint64")},
    "half": pa.array(np.array([0.5, 1, 2, np.inf], "f2")),
    "double": pa.array([0.1, float("nan"), None, -0.0]),
    "bool": pa.array([True, None, False, True]),
    "text": pa.array(["é\r\n", "", None, "\ufeffx"]),
    "large": pa.array([b"\0", b"", None, b"\xff"], pa.large_binary()),
    "view": pa.array(["a" * 40, "", None, "b"], pa.string_view()),
    "fixed": pa.array([b"ab", None, b"cd", b"ef"], pa.binary(2)),
    "category": pa.array(["x", "y", None, "x"]).dictionary_encode(),
    "nothing": pa.nulls(4),
    "tokens": pa.array([[1, 2], [], None, [3, None]], pa.list_(pa.int32())),
    "flags": pa.array([[True], [False, True], [], None]),
    "boxes": pa.array([[[1.0, 2.0]], [], [[1.0], [2.0, 3.0]], [[], []]]),
    "holes": pa.array([[[1], None], [None], [[2, 3], [4, 5]], None]),
    "pairs": pa.array([[[1, 2]], [], [[3, 4], [5, 6]], None], pa.list_(pa.list_(pa.int8(), 2))),
    "vector": pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.float32(), 2)),
    "words": pa.array([["a", None], [], None, ["b"]]),
    "meta": pa.array([{"a": 1, "b": {"c": "x"}}, None, {"a": None, "b": None}, {"b": {"c": "y"}}]),
    "meta.a": pa.array([5, 6, 7, 8]),
    "objects": pa.array([[{"at": NOON, "n": 1}], [], None, [None, {"at": None, "n": 2}]]),
    "map": pa.array(
        [[("k", Decimal("1.5"))], [], None, [("k", None)]],
        pa.map_(pa.string(), pa.decimal128(4, 1)),
    ),
    "when": pa.array([NOON, None, NOON, NOON], pa.timestamp("us", "Asia/Tokyo")),
    "nanos": pa.array([1, 2, None, 4], pa.timestamp("ns")),
    "day": pa.array([NOON.date(), None, dt.date.min, dt.date.max]),
    "time": pa.array([NOON.time(), None, dt.time.min, dt.time.max]),
    "span": pa.array([1, 2, None, -4], pa.duration("ms")),
    "price": pa.array([Decimal("1.50"), None, Decimal("-2"), 0], pa.decimal256(50, 2)),
    "uuid": pa.array([uuid.UUID(int=n).bytes for n in range(4)], pa.uuid()),
}
_ARROW_ONLY = {
    "union": pa.UnionArray.from_sparse(
        pa.array([0, 1, 0, 1], "int8"), [pa.array([NOON] * 4), pa.array(list("abcd"))]
    ),
    "runs": pa.RunEndEncodedArray.from_arrays([3, 4], ["a", "b"]),
    "views": pa.ListViewArray.from_arrays([2, 0, 1, 0], [1, 3, 0, 2], [7, 8, 9]),
    "interval": pa.array([pa.MonthDayNano([1, 2, 3])] * 4),
}
WRITERS = {
    "snappy.parquet": lambda path, table: pq.write_table(table, path),
    "groups.parquet": lambda path, table: pq.write_table(table, path, 1, compression="zstd"),
    "v2.parquet": lambda path, table: pq.write_table(
        table, path, data_page_version="2.0", use_dictionary=False
    ),
    "file.arrow": lambda path, table: write_arrow(path, table, 3),
    "lz4.feather": lambda path, table: write_arrow(path, table, 3, compression="lz4"),
    "stream.arrows": lambda path, table: write_arrow(path, table, 1),
    "zstd.arrows": lambda path, table: write_arrow(path, table, 1, compression="zstd"),
}


def every_type(name):
    """That a file of this name can hold."""
    return pa.table(COLUMNS | ({} if name.endswith(".parquet") else _ARROW_ONLY))


def photos(rows, first=0, size=90_000):
    """Values that hardly compress, but for a header that they share, as JPEGs do."""
    numbers = range(first, first + rows)
    return pa.table(
        {
            "id": [f"{n:04}" for n in numbers],
            "photo": [
                b"head" * (size // 200) + np.random.default_rng(n).bytes(size + n) for n in numbers
            ],
            "label": [n % 3 for n in numbers],
        }
    )


def write_arrow(path, table, rows=None, **options):
    new = pa.ipc.new_stream if path.suffix == ".arrows" else pa.ipc.new_file
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def cached_bytes(cache):
    return sum(file.stat().st_size for file in cache.glob("data/*"))


def read(path):
    data = path.read_bytes()
    if data.startswith(b"PAR1"):
        return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    return (pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream)(data).read_all()


def rows_of(table):
    return rows_of_samples(table.to_pylist())


def rows_of_samples(samples):
    return [repr(_without_nulls(sample)) for sample in samples]


def rows_in(source, **options):
    """In the form of `rows_of`."""
    return rows_of_samples(IndexedShardDataset(source, as_dict=True, **options))


def _without_nulls(row):
    """A null is a missing field, and a struct with no fields left is one too."""
    if isinstance(row, torch.Tensor):
        return row.tolist()
    if not isinstance(row, dict):
        return row
    entries = {str(name): _without_nulls(value) for name, value in sorted(row.items())}
    return {name: value for name, value in entries.items() if value is not None and value != {}}
