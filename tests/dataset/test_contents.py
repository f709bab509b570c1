"""`ds.fields`, `ds.columns`, `ds.to_pandas()` and `index.sql`."""

import json
import sys

import numpy as np
import pandas as pd
import pytest

from tdfs import Index, IndexedShardDataset, QueryError, TdfsError, build_index, mix
from tests.support.shards import numbered_tar, rollout, write_tar

OWN = ["number", "shard", "row", "key", "size"]


def test_stored_fields_are_known_without_reading(samples, folder, tmp_path):
    rollout(3).save(folder / "t.tdz")
    index, right = Index(folder), Index(write_tar(tmp_path / "r.tar", {"000001.a.npy": b""}))
    for shard in folder.glob("*.t[ad][rz]"):
        shard.unlink()
    dataset = IndexedShardDataset(index)
    assert dataset.fields == ["bin", "cls", "obs/pixels", "obs/state", "step"]
    some = IndexedShardDataset(index, fields=["cls", "obs/state"], labels="shard")
    assert some.where("row < 3").with_columns("row").fields == ["cls", "label", "obs/state", "row"]
    assert some.join(right, prefix="r_").fields == ["cls", "label", "obs/state", "r_a.npy"]
    assert IndexedShardDataset(right, nested=True).fields == ["a"]


@pytest.mark.parametrize("as_dict", [False, True])
def test_fields_follow_functions(folder, as_dict):
    rollout(3).save(folder / "t.tdz")
    dataset = IndexedShardDataset(folder, as_dict=as_dict)
    assert dataset.rename(n="step").fields == ["n", "obs/pixels", "obs/state"]
    assert dataset.map(lambda sample: {"y": {"a": 1}}).fields == ["y"]
    assert "is_pad" in dataset.episodes(by="shard").slices(2, pad=True).fields
    assert mix([dataset.rename(n="step", keep=False), dataset]).fields[::3] == ["n", "step"]
    assert dataset.where("0").map(str).fields == []


def test_fields_and_columns_are_those_of_the_build(samples, folder):
    dataset = IndexedShardDataset(folder)
    assert (dataset.fields, dataset.columns) == (["bin", "cls"], OWN)
    write_tar(folder / "z.tar", {"a.txt": b""})
    build_index(folder, columns={"label": "cls"})
    renewed = dataset.refreshed()
    assert (renewed.fields, renewed.columns) == (["bin", "cls", "txt"], [*OWN, "label"])
    assert mix([dataset]).columns == []


def test_a_subclass_may_take_the_names(samples, folder):
    class Own(IndexedShardDataset):
        def __init__(self, source):
            self.fields, self.columns = "mine", "too"
            super().__init__(source)
            self.stats = self.to_pandas = None

    dataset = Own(folder)
    assert (dataset.fields, dataset.columns, dataset.stats) == ("mine", "too", None)
    assert dataset.where("row = 0").stats()["cls"].overall.mean == 10


@pytest.mark.slow
def test_to_pandas_has_the_view_s_rows_and_reads_no_shard(folder):
    numbered_tar(folder / "a.tar", range(6))
    write_tar(folder / "b.tar", {"caf\udce9.cls": b"9"})
    dataset = IndexedShardDataset(build_index(folder, columns={"label": "cls"}))
    for shard in folder.glob("*.tar"):
        shard.unlink()
    frame = dataset.where("label > 3").with_columns(w=[0.5, 1.5, 2.5]).to_pandas()
    assert list(frame) == [*OWN, "label", "w"]
    assert frame[["key", "label", "w"]].to_dict("list") == {
        "key": ["000004", "000005", "caf\udce9"],
        "label": [4, 5, 9],
        "w": [0.5, 1.5, 2.5],
    }
    assert (frame["label"].dtype, list(frame.index)) == (np.int64, [0, 1, 2])
    assert dataset.where("0").to_pandas().shape == (0, 6)


def test_to_pandas_says_what_to_install(samples, folder, monkeypatch):
    dataset = IndexedShardDataset(folder)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(TdfsError, match=r"pip install 'tdfs\[pandas\]'"):
        dataset.to_pandas()


@pytest.mark.slow
def test_sql_gives_dicts(samples, folder):
    index = Index(folder)
    rows = index.sql("SELECT key, row FROM samples WHERE number IN (?, ?)", np.int64(12), 29)
    assert next(rows) == {"key": "000012", "row": 2}
    assert list(rows) == [{"key": "000029", "row": 9}]
    assert list(index.sql("SELECT ? AS text", "'; --")) == [{"text": "'; --"}]
    for query in ("SELECT nothing FROM samples", "DELETE FROM records", "SELECT ?"):
        with pytest.raises(QueryError):
            index.sql(query)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([None, 2**60 + 1, -3], "Int64"),
        ([None, 1, 2], "Int64"),
        ([None, 2**63 + 1, 2], "UInt64"),
        ([None, 2**63 + 1, -2], "object"),
        ([None, 2**60 + 1, 0.5], "object"),
        ([None, 1.0, 2.0], "float64"),
        ([None, "1", "a"], "object"),
    ],
)
def test_to_pandas_rounds_no_integer(values, dtype, folder, tmp_path):
    members = {f"{n}.json": json.dumps({"id": value}).encode() for n, value in enumerate(values)}
    shard = write_tar(folder / "a.tar", members)
    right = IndexedShardDataset(build_index(shard, columns={"id": "json.id"}))
    left = IndexedShardDataset(write_tar(tmp_path / "l.tar", {f"{n}.txt": b"" for n in range(3)}))
    for dataset in (right, left.join(right.where("id IS NOT NULL"), how="left")):
        column = dataset.to_pandas()["id"]
        assert [None if pd.isna(value) else value for value in column.tolist()] == values
        assert column.dtype == dtype
