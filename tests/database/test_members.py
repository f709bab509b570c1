"""Finding members by path."""

import pytest

from indexer.database.catalog import Catalog
from tdfs import build_index
from tdfs.mounting.tree import Tree
from tests.support.shards import write_tar


@pytest.mark.parametrize("view", ["shards", "merged"])
def test_names_that_share_a_key_parse_their_record_once(view, folder, monkeypatch):
    members = {f"cat.{n}.jpg": b"%d" % n for n in range(500)}
    write_tar(folder / "a.tar", members)
    with pytest.warns(UserWarning, match="--split last"):
        tree = Tree(build_index(folder), view)
    queries, original = [], Catalog.records_where
    monkeypatch.setattr(Catalog, "records_where", lambda *a: queries.append(a) or original(*a))
    files = {name: tree.find(f"a.tar/{name}" if view == "shards" else name) for name in members}
    assert {name: file.read(0, file.size) for name, file in files.items()} == members
    assert len(queries) == 1
