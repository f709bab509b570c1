"""Columns taken at indexing, and the subsets that SQL picks by them."""

import json
import pickle
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack

from indexer.reading.subsets import Subset
from tdfs import IndexedShardDataset, TdfsError, TdfsWarning, build_index
from tests.support.shards import numbered_tar, rollout, write_samples, write_tar
from tests.support.tools import FIXTURES, tdfs

MDS = FIXTURES / "mds"
DESCRIPTIONS = [
    {"width": 300, "score": 0.5, "tags": ["a", "b"], "by": {"name": "o'hara"}, "ok": True},
    {"width": 100, "score": 1, "tags": [], "by": None, "ok": False},
    {"width": 256},
    None,
]
COLUMNS = {
    "label": "cls",
    "width": "json.width",
    "score": "json.score",
    "tag": "json.tags.1",
    "tags": "json.tags",
    "name": "json.by.name",
    "ok": "json.ok",
    "order": "txt",
}


@pytest.fixture
def dataset(folder):
    samples = [
        {"__key__": f"k{n}", "cls": n % 2, "txt": f"text {n}"} | ({"json": d} if d else {})
        for n, d in enumerate(DESCRIPTIONS)
    ]
    write_samples(folder / "a.tar", samples[:3])
    write_samples(folder / "b.tar", samples[3:])
    return IndexedShardDataset(build_index(folder, columns=COLUMNS))


def keys(view):
    return [sample["__key__"] for sample in view]


@given(st.integers(0, 300).flatmap(lambda n: st.lists(st.booleans(), min_size=n, max_size=n)))
def test_a_subset_agrees_with_a_mask(flags):
    mask, total = np.array(flags, bool), len(flags)
    numbers = np.flatnonzero(mask)
    subset = pickle.loads(pickle.dumps(Subset.of(total, [numbers[1::2], numbers[::-2], numbers])))
    assert subset[np.arange(len(subset))].tolist() == numbers.tolist()
    assert subset.holds(np.arange(total)).tolist() == flags
    assert subset.count_below(np.arange(total + 1)).tolist() == [0, *mask.cumsum()]
    assert len(subset & Subset.of(total, [np.arange(0, total, 2)])) == mask[::2].sum()


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("label", "int64", [0, 1, 0, 1]),
        ("width", "float64", [300, 100, 256, np.nan]),
        ("score", "float64", [0.5, 1, np.nan, np.nan]),
        ("ok", "float64", [1, 0, np.nan, np.nan]),
        ("tag", "object", ["b", None, None, None]),
        ("tags", "object", ['["a", "b"]', "[]", None, None]),
        ("name", "object", ["o'hara", None, None, None]),
        ("order", "object", [f"text {n}" for n in range(4)]),
        ("shard", "object", ["a.tar", "a.tar", "a.tar", "b.tar"]),
    ],
)
def test_columns_of_a_tar(name, dtype, expected, dataset):
    np.testing.assert_array_equal(dataset.column(name), np.array(expected, dtype), strict=True)


def test_where(dataset):
    assert keys(dataset.where("label = ? AND width >= 256", 0)) == ["k0", "k2"]
    assert keys(dataset.where("label = :n -- odd", n=np.int64(1))) == ["k1", "k3"]
    assert keys(dataset.where("label = ?", torch.tensor(1)).where("width IS NULL")) == ["k3"]
    assert keys(dataset.where("name = ?", "o'hara")) == ["k0"]
    assert keys(dataset.where("key = ?", "' OR 1 --")) == []
    assert keys(dataset.where("size = ? AND shard = 'b.tar'", len("1" + "text 3"))) == ["k3"]
    assert keys(dataset.where("'a' IN (SELECT value FROM json_each(tags))")) == ["k0"]
    widths = dataset.where("width > 100").column("width")
    np.testing.assert_array_equal(widths, np.array([300, 256]), strict=True)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda d: d.where("hieght > 1"), "no such column: hieght. Samples have .* width"),
        (lambda d: d.column("hieght"), "no such column"),
        (lambda d: d.column('key" FROM samples --'), "no such column"),
        (lambda d: d.where("label = ?"), "bindings"),
        (lambda d: d.where("label = ?", [1]), "not supported"),
        (lambda d: d.where("1; DROP TABLE records"), "one statement"),
        (lambda d: d.where("0) UNION SELECT (-1"), "syntax error"),
        (lambda d: d.where("0 UNION SELECT -1"), "syntax error"),
    ],
)
def test_bad_sql(ask, message, dataset):
    with pytest.raises(TdfsError, match=message):
        ask(dataset)


def test_a_column_that_no_sample_has_is_warned_of(dataset, folder):
    with pytest.warns(TdfsWarning, match=r"column w=json\.wdth") as warned:
        build_index(folder, columns={"width": "json.width", "w": "json.wdth"})
    assert len(warned) == 1


def test_columns_of_tensordict_shards_among_tars(folder):
    named = rollout(3, first=10).set("name", NonTensorStack("x", "y", "z"))
    named["half"] = torch.tensor([[0.5], [1.5], [2.5]], dtype=torch.bfloat16)
    first = rollout(4)
    first.save(folder / "a.tdz")
    numbered_tar(folder / "b.tar", [77])
    named.memmap(folder / "c")
    columns = {"step": "step", "x": "obs.state.0", "y": "obs/state.1", "name": "name", "h": "half"}
    dataset = IndexedShardDataset(build_index(folder, columns=columns))
    rows = dataset.where("step IS NOT NULL")
    states = torch.cat([first["obs", "state"], named["obs", "state"]])
    assert rows.column("step").tolist() == rows[:]["step"].tolist() == [0, 1, 2, 3, 10, 11, 12]
    assert [rows.column(name).tolist() for name in "xy"] == states.T[:2].tolist()
    assert dataset.column("name").tolist() == [None] * 5 + ["x", "y", "z"]
    assert dataset.where("h > 1").column("key").tolist() == ["c/1", "c/2"]
    assert [len(dataset.having(*f)) for f in (["obs"], ["name", "obs/state"], ["cls"])] == [7, 3, 1]


@pytest.mark.parametrize("case", ["multi_shard", "zstd"])
def test_columns_of_mds(case, tmp_path):
    expected = json.loads((MDS / case / "expected.json").read_text())["samples"]
    folder = shutil.copytree(MDS / case, tmp_path / case)
    dataset = IndexedShardDataset(build_index(folder, columns={"id": "id", "text": "text"}))
    for name in ("id", "text"):
        assert dataset.column(name).tolist() == [row[name]["value"] for row in expected]
    assert list(dataset.where("id IN (3, 20)")[:]["text"]) == ["row 3", "row 20"]


def test_the_command_line_takes_columns_and_a_refresh_keeps_them(samples, folder):
    tdfs("index", folder, "--column", "label=cls")
    numbered_tar(folder / "a.tar", [99])
    with closing(sqlite3.connect(build_index(folder).path)) as database:
        rows = database.execute("SELECT number, label FROM samples ORDER BY number").fetchall()
    assert rows == list(enumerate([99, *range(30)]))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"key": "cls"}, "is taken"),
        ({"a b": "cls"}, "identifier"),
        ({"x": "nothing"}, "names no field"),
        ({"x": "bin"}, "no number or text"),
        ({"x": "obs.state"}, "not one real number"),
        ({f"c{n}": "cls" for n in range(1001)}, "over the limit"),
    ],
)
def test_bad_columns(columns, message, samples, folder):
    rollout(2).save(folder / "t.tdz")
    with pytest.raises(TdfsError, match=message):
        build_index(folder, columns=columns, jobs=1)


def test_text_inside_a_list_can_be_searched(folder):
    write_tar(folder / "a.tar", {"0.json": b'{"tags": ["caf\\u00e9"]}', "1.json": b"{}"})
    dataset = IndexedShardDataset(build_index(folder, columns={"tags": "json.tags"}))
    assert keys(dataset.where("tags LIKE '%café%'")) == ["0"]
