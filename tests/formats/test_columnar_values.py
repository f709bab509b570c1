"""Every kind of Arrow value, in every way of storing it, comes back as pyarrow reads it."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from indexer.formats.columnar import parquet, reader
from tdfs import IndexedShardDataset, build_index
from tests.support.compare import in_tree
from tests.support.tables import read, rows_in, rows_of, write_arrow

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
ARROW_ONLY = {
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


@pytest.fixture(params=[1 << 20, 1], ids=["one run", "many runs"])
def any_runs(request, monkeypatch):
    monkeypatch.setattr(reader, "_PIECE_BYTES", request.param)


@pytest.mark.parametrize("name", WRITERS)
def test_every_type(name, folder, any_runs):
    table = pa.table(COLUMNS | ({} if name.endswith(".parquet") else ARROW_ONLY))
    WRITERS[name](folder / name, table)
    assert rows_in(folder) == rows_of(read(folder / name))


def test_a_stream_without_dictionaries_is_entered_midway(folder, any_runs):
    table = pa.table({name: COLUMNS[name] for name in ("bool", "words", "tokens")})
    write_arrow(folder / "a.arrows", table, 1, compression="zstd")
    assert rows_in(folder) == rows_of(table)


def test_numbers_and_lists_of_them_are_tensors(folder):
    pq.write_table(pa.table(COLUMNS), folder / "a.parquet")
    for decode in (True, False):
        first, second, third, last = IndexedShardDataset(folder, decode=decode)
        assert (first["int8"].dtype, first["half"].dtype) == (torch.int8, torch.float16)
        assert (first["tokens"].dtype, second["tokens"].shape) == (torch.int32, (0,))
        assert (third["pairs"].shape, second["pairs"].shape) == ((2, 2), (0, 2))
        assert (last["tokens"], third["boxes"]) == ([3, None], [[1.0], [2.0, 3.0]])
        assert (first["meta", "a"], first["meta.a"]) == (1, 5)
        assert first["text"] == ("é\r\n" if decode else "é\r\n".encode())
        assert second.get("int8", None) is None


def test_a_tensor_column_has_its_shape(folder):
    values = np.arange(24, dtype="f4").reshape(4, 2, 3)
    pq.write_table(
        pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)}), folder / "a.pq"
    )
    assert IndexedShardDataset(folder)[:]["x"].tolist() == values.tolist()


def test_an_empty_list_has_the_inner_shape_of_the_others(folder):
    pq.write_table(pa.table({"boxes": [[], [[1, 2, 3, 4]], None]}), folder / "a.parquet")
    assert [
        sample.get("boxes", None) is None or sample["boxes"].shape
        for sample in IndexedShardDataset(folder)
    ] == [(0, 4), (1, 4), True]


def test_partition_folders_are_columns_and_pandas_still_reads_them(folder):
    table = pa.table(
        {"x": range(4), "year": [2020, 2020, -1, 7], "kind": ["a/b é", "a/b é", "007", None]}
    )
    pq.write_to_dataset(table, folder, ["year", "kind"])
    assert sorted(rows_in(folder)) == sorted(rows_of(table))
    assert (
        len(IndexedShardDataset(folder).refreshed()) == len(IndexedShardDataset(f"{folder}/*")) == 4
    )
    assert sorted(pq.read_table(folder, partitioning=None)["x"].to_pylist()) == [0, 1, 2, 3]


def test_columns_of_one_name_are_both_kept(folder):
    pq.write_table(pa.table([[1], ["x"]], names=["a", "a"]), folder / "a.parquet")
    assert IndexedShardDataset(folder, as_dict=True)[0] == {"a": 1, "a~2": "x"}


def test_no_rows_and_rows_of_nulls(folder):
    pq.write_table(pa.table({"a": pa.array([], "int8")}), folder / "a.parquet")
    pq.write_table(pa.table({"a": pa.array([None, None], "int8")}), folder / "b.parquet")
    write_arrow(folder / "c.arrow", pa.table({"a": pa.array([], "int8")}))
    assert rows_in(folder) == ["{}", "{}"]


def test_numbers_need_no_record_for_each_row(folder, any_runs):
    table = pa.table({"n": range(20_000), "state": [[n, -n] for n in range(20_000)]})
    pq.write_table(table, folder / "a.parquet", row_group_size=3000)
    index = build_index(folder)
    assert index.path.stat().st_size < 100_000
    assert IndexedShardDataset(index)[[19_999, 3000, 2999]]["state"][:, 1].tolist() == [
        -19_999,
        -3000,
        -2999,
    ]


def test_cells_as_files(folder):
    names = "int8", "text", "large", "tokens", "meta", "objects", "day"
    pq.write_table(pa.table({name: COLUMNS[name] for name in names}), folder / "a.parquet")
    files = in_tree(folder, "a.parquet/0")
    assert np.frombuffer(files.pop("tokens.npy")[-8:], "i4").tolist() == [1, 2]
    assert files == {
        "int8.txt": b"1\n",
        "text.txt": "é\r\n".encode(),
        "large.bin": b"\0",
        "meta": "directory",
        "meta/a.txt": b"1\n",
        "meta/b": "directory",
        "meta/b/c.txt": b"x",
        "objects.json": b'[{"at": "2024-02-29 12:00:00.000007", "n": 1}]',
        "day.txt": b"2024-02-29\n",
    }


@st.composite
def _typed_values(draw, depth=0):
    """An Arrow type, and a strategy for its values."""
    leaves = [
        (pa.int16(), st.integers(-9, 9)),
        (pa.bool_(), st.booleans()),
        (pa.string(), st.text("aé", max_size=2)),
    ]
    shape = draw(st.sampled_from(["leaf", "list", "list", "struct"] if depth < 3 else ["leaf"]))
    if shape == "leaf":
        kind, values = draw(st.sampled_from(leaves))
    else:
        kind, values = draw(_typed_values(depth + 1))
        if shape == "list":
            kind, values = pa.list_(kind), st.lists(values, max_size=2)
        else:
            kind, values = (
                pa.struct({"x": kind, "n": pa.int8()}),
                st.fixed_dictionaries({"x": values, "n": st.just(1)}),
            )
    return kind, (values | st.none()) if draw(st.booleans()) else values


@pytest.mark.slow
@given(data=st.data(), name=st.sampled_from(sorted(WRITERS)))
def test_any_nesting_however_pyarrow_cuts_it(data, name, new_folder, monkeypatch):
    kind, values = data.draw(_typed_values())
    table = pa.table({"v": pa.array(data.draw(st.lists(values, min_size=1, max_size=6)), kind)})
    WRITERS[name](shard := new_folder() / name, table)
    monkeypatch.setattr(parquet, "_MOST_ROWS_PER_ARRAY", 100)
    index = build_index(shard)
    monkeypatch.setattr(parquet, "_MOST_ROWS_PER_ARRAY", 2)
    assert rows_in(index) == rows_of(table)


@pytest.mark.slow
def test_public_files(public_data, tmp_path):
    files = [*public_data.glob("parquet-testing/*.parquet"), public_data / "croissant/0000.parquet"]
    assert len(files) > 15
    for file in files:
        if "encrypt" not in file.name:
            index = build_index(file, output=tmp_path / file.name)
            assert rows_in(index) == rows_of(read(file)), file
