"""Every kind of Arrow value, in every way of storing it, comes back as pyarrow reads it."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tdfs import IndexedShardDataset, build_index
from tests.support.compare import in_tree
from tests.support.tables import COLUMNS, WRITERS, every_type, read, rows_in, rows_of, write_arrow


@pytest.mark.parametrize("name", WRITERS)
def test_every_type(name, folder):
    WRITERS[name](folder / name, every_type(name))
    assert rows_in(folder) == rows_of(read(folder / name))


@pytest.mark.parametrize("name", ["snappy.parquet", "file.arrow", "lz4.feather"])
def test_large_values_of_each_type_with_nulls(name, folder):
    long = list(range(2000))
    columns = {
        "text": ["é" * 9000, None, "", "a" * 9000],
        "inner": [{"n": 1, "raw": bytes(9000)}, None, {"raw": None}, {"raw": b"x" * 9000}],
        "fixed": pa.array([b"a" * 5000, None, b"b" * 5000, b"c" * 5000], pa.binary(5000)),
        "tokens": pa.array([long, None, [], long[::-2]], pa.list_(pa.int16())),
        "vector": pa.array([long, long[::-1]] * 2, pa.list_(pa.float32(), 2000)),
        "pairs": pa.array([[[1, 2]] * 500, [], None, [[3, 4]]], pa.list_(pa.list_(pa.int32(), 2))),
    }
    WRITERS[name](folder / name, pa.table(columns))
    assert rows_in(folder) == rows_of(read(folder / name))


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


@pytest.mark.parametrize("name", ["snappy.parquet", "file.arrow"])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
def test_tensors_keep_their_shape_when_permuted_or_in_lists(name, order, folder):
    stored = np.arange(4 * 60, dtype="f4").reshape(4, 3, 4, 5)
    kind = pa.fixed_shape_tensor(pa.float32(), (3, 4, 5), permutation=order)
    flat = pa.array(stored.reshape(4, -1).tolist(), kind.storage_type)
    tensors = pa.ExtensionArray.from_storage(kind, flat)
    lists = pa.ListArray.from_arrays([0, 1, 1, 4, 4], tensors)
    WRITERS[name](folder / name, pa.table({"one": tensors, "some": lists}))
    expected = stored.transpose(0, *np.add(order, 1))  # as Arrow's specification has it
    samples = list(IndexedShardDataset(folder))
    assert [sample["one"].tolist() for sample in samples] == expected.tolist()
    assert samples[2]["some"].tolist() == expected[1:].tolist()
    assert samples[1]["some"].shape == (0, *expected.shape[1:])


@pytest.mark.parametrize("words", [["cat", "a" * 40], [b"\xff", b""]])
def test_a_dictionary_of_views(words, folder):
    views = pa.array(words, pa.string_view() if words[0] == "cat" else pa.binary_view())
    column = pa.DictionaryArray.from_arrays(pa.array([1, None, 0], "uint32"), views)
    write_arrow(folder / "a.arrow", pa.table({"k": column}))
    assert list(IndexedShardDataset(folder)[:]["k"]) == [words[1], None, words[0]]


def test_a_part_of_a_struct_with_an_extension_type(folder):
    import pandas as pd

    pd.DataFrame({"n": [5, 6], "span": pd.interval_range(0, 2)}).to_parquet(folder / "a.parquet")
    dataset = IndexedShardDataset(folder, fields=["span/right", "n"], as_dict=True)
    assert dataset[1] == {"n": 6, "span": {"right": 2}}


def test_int96_times_neither_wrap_round_nor_lose_digits(folder):
    far = [dt.datetime(9999, 12, 31), None, dt.datetime(1, 1, 1)]
    nanos = pa.array([1, 2_000_000_003, None], pa.timestamp("ns"))
    table = pa.table({"far": far, "near": nanos, "list": [far, [], None], "n": [1, 2, 3]})
    as_spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(table, folder / "a.parquet", **as_spark)
    assert rows_in(folder) == rows_of(table)


@pytest.mark.parametrize("names", [["09", "10", "-1"], ["007", "7", "a"], ["1", "1.5"]])
def test_partition_folders_have_one_type(names, folder):
    for name in names:
        (folder / f"part={name}").mkdir()
        pq.write_table(pa.table({"x": [1]}), folder / f"part={name}/0.parquet")
    expected = pq.read_table(folder)
    assert sorted(rows_in(folder)) == sorted(rows_of(expected))
    assert set(np.array(list(IndexedShardDataset(folder)[:]["part"])).tolist()) == set(
        expected["part"].to_pylist()
    )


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
    assert sorted(IndexedShardDataset(folder, fields=["year"])[:]["year"]) == [-1, 7, 2020, 2020]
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


def test_values_as_files(folder):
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


@pytest.mark.slow
def test_public_files(public_data, tmp_path):
    files = [*public_data.glob("parquet-testing/*.parquet"), public_data / "croissant/0000.parquet"]
    assert len(files) > 15
    for file in files:
        if "encrypt" not in file.name:
            index = build_index(file, output=tmp_path / file.name)
            assert rows_in(index) == rows_of(read(file)), file
