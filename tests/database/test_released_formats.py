"""What a released tdfs wrote. The files in `fixtures/format-1` are never made again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tdfs import Index, IndexedShardDataset, build_index, make_loader, mix
from tests.support.compare import in_tree, node_at
from tests.support.shards import numbered_tar
from tests.support.tools import FIXTURES, tdfs

MDS_ROWS = json.loads((FIXTURES / "mds" / "gz" / "expected.json").read_text())["samples"]
ORDERS = json.loads((FIXTURES / "released-orders.json").read_text())


@pytest.fixture
def index(tmp_path):
    return Path(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy")) / "index.sqlite"


def test_every_sample_of_format_1(index):
    assert index.read_bytes()[60:64] == (1).to_bytes(4, "big")
    dataset = IndexedShardDataset(index)
    assert [int(dataset[n]["cls"]) for n in range(9)] == list(range(9))
    assert [dataset[n]["txt"] for n in (0, 1, 4)] == ["zero", "zero", "four" * 30]
    assert (dataset[6]["name"], dataset[6]["obs", "x"].tolist()) == ("six", [1, 1, 1])
    assert list(dataset[9:]["text"]) == [row["text"]["value"] for row in MDS_ROWS]
    assert dataset.get("../2")["cls"] == 2
    assert dataset.where("label IS NOT NULL").column("label").tolist() == list(range(9))


def test_the_tree_and_views_of_format_1(index):
    assert node_at(index, "a.tar/README").read(0, 9) == b"no sample"
    assert "No problems in 7 shards" in tdfs("verify", "--deep", index).err
    with closing(sqlite3.connect(Index(index).path)) as database:
        found = database.execute("SELECT * FROM members WHERE path = 'd/0.cls'").fetchall()
    assert found == [("a.tar", "d/0.cls", 512, 1)]


def test_format_1_can_be_refreshed(index):
    before = Index(index).read(slice(None))
    added = numbered_tar(index.with_name("z.tar"), [9])
    assert build_index([index, index.with_name("z.tar")]).read(slice(None)) == before + added
    assert build_index(index.parent, output=index).read(slice(None)) == before + added


def test_released_splits_and_mixes(index):
    def numbers(view):
        return [view.locate(position).index for position in range(len(view))]

    dataset = IndexedShardDataset(index)
    parts = dataset.split(a=0.5, b=0.3, c=0.2, seed=3)
    assert {name: numbers(part) for name, part in parts.items()} == ORDERS["split"]
    mixed = mix([dataset.where("number < 5"), dataset], weights=[2, 1], length=30, seed=1)
    assert numbers(mixed) == ORDERS["mix"]


class Numbers(IndexedShardDataset):
    def __getitem__(self, number):
        return int(number)


@pytest.mark.parametrize("saved", ORDERS["loaders"], ids=["plain", "window"])
def test_a_released_loader_state_resumes(index, saved):
    loader = make_loader(Numbers(index), batch_size=3, window=saved["state"]["window"])
    loader.load_state_dict(saved["state"])
    assert [number for batch in loader for number in batch.tolist()] == saved["rest"]


def views_of(path):
    with closing(sqlite3.connect(path)) as database:
        views = ("shards", "samples", "members")
        return [database.execute(f"SELECT * FROM {view}").fetchall() for view in views]


def test_format_1_becomes_format_2_when_changed_and_reads_no_shard(index, tmp_path):
    samples, views, tree = Index(index).read(slice(None)), views_of(index), in_tree(index)
    notes = json.loads(tdfs("info", index, "--json").out)["oddities"]
    away = [(path, tmp_path / path.name) for path in index.parent.glob("[a-g]*")]
    for path, hidden in away:
        path.rename(hidden)
    build_index(index, on_error="skip")
    for path, hidden in away:
        hidden.rename(path)
    assert index.read_bytes()[60:64] == (3).to_bytes(4, "big")
    assert (Index(index).read(slice(None)), views_of(index), in_tree(index)) == (
        samples,
        views,
        tree,
    )
    assert json.loads(tdfs("info", index, "--json").out)["oddities"] == notes != {}
    loader = make_loader(Numbers(index), batch_size=3)
    loader.load_state_dict(ORDERS["loaders"][0]["state"])
    assert [number for batch in loader for number in batch.tolist()] == ORDERS["loaders"][0]["rest"]
