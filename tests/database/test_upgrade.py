"""Opening indexes that earlier releases wrote, wherever they and their shards are."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from pickle import dumps, loads

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdfs import (
    Index,
    IndexedShardDataset,
    IndexFileError,
    StaleShardError,
    TdfsWarning,
    build_index,
    make_loader,
)
from tests.support.shards import overwrite
from tests.support.tools import FIXTURES, run, tdfs

EXPECTED = json.loads((FIXTURES / "format-2/unkeyed/expected.json").read_text())
NUMBERS = [declared for _, declared, _ in EXPECTED["samples"]]

pytestmark = pytest.mark.filterwarnings("error::tdfs.TdfsWarning")


@pytest.fixture
def path(tmp_path):
    """Parquet, Arrow and TFRecord in order of arrival, with a column, a table and hashes."""
    return Path(shutil.copytree(FIXTURES / "format-2/unkeyed", tmp_path / "old")) / "index.sqlite"


def shards_of(path):
    return [file for file in path.parent.glob("?.*") if file.is_file()]


def columns_of(index):
    rows = index.sql("SELECT key, declared, score FROM samples ORDER BY number")
    return [list(row.values()) for row in rows]


def numbers_of(index):
    return IndexedShardDataset(index, fields=["n"])[:]["n"].tolist()


def version_of(path):
    return int.from_bytes(path.read_bytes()[60:64], "big")


def test_samples_keep_their_order_keys_and_columns(path):
    old = path.read_bytes()
    index = Index(path)
    assert (columns_of(index), numbers_of(index)) == (EXPECTED["samples"], NUMBERS)
    assert version_of(path) == 3
    assert (path.parent / ".tdfs/index.sqlite.format-2").read_bytes() == old
    written = path.stat()
    assert columns_of(Index(path)) == EXPECTED["samples"]
    assert path.stat().st_ino == written.st_ino


def test_splits_and_loader_states_stay_the_same(path):
    dataset = IndexedShardDataset(path, fields=["n"], as_dict=True)
    for name, options in {"split": {}, "split by": {"by": "declared"}}.items():
        parts = dataset.split(a=0.5, b=0.5, seed=1, **options)
        assert {part: parts[part].column("key").tolist() for part in parts} == EXPECTED[name]
    loader = make_loader(dataset, batch_size=4, seed=2)
    loader.load_state_dict(EXPECTED["state"])
    assert [n for batch in loader for n in batch["n"].tolist()] == EXPECTED["rest"]


def test_the_first_use_may_be_a_refresh_that_adds_a_shard_and_a_column(path):
    pq.write_table(pa.table({"n": [50], "word": ["w50"]}), path.with_name("0.parquet"))
    with pytest.warns(TdfsWarning, match="1 new sample found no row"):
        index = build_index(shards_of(path), output=path, columns={"declared": "n", "w": "word"})
    assert columns_of(index) == [*EXPECTED["samples"], ["0.parquet/0", 50, None]]
    assert IndexedShardDataset(index).column("w")[[0, 6, -1]].tolist() == ["w10", "w20", "w50"]


@pytest.mark.slow
def test_its_hashes_are_kept(path):
    assert "No problems in 4 shards" in tdfs("verify", "--deep", path).err


def test_on_a_read_only_disk_it_is_upgraded_in_the_cache(path, small_disk):
    path = Path(shutil.copytree(path.parent, small_disk / "old")) / path.name
    run("mount", "-o", "remount,ro", small_disk)
    with Index(path) as index, loads(dumps(index)) as copy:
        assert (columns_of(copy), numbers_of(copy)) == (EXPECTED["samples"], NUMBERS)
        assert (index.path, version_of(path)) == (path, 2)


def test_the_file_behind_a_link_is_left_alone(path, tmp_path):
    path.symlink_to(path.rename(tmp_path / "blob"))
    assert numbers_of(Index(path)) == NUMBERS
    assert version_of(tmp_path / "blob") == 2


def test_several_readers_may_open_it_at_once(path):
    with ThreadPoolExecutor(4) as threads:
        indexes = list(threads.map(Index, [path] * 4))
    assert [numbers_of(index) for index in indexes] == [NUMBERS] * 4


def test_shards_that_have_moved_are_scanned_once_they_are_found(path, folder):
    for shard in shards_of(path):
        shard.rename(folder / shard.name)
    with pytest.warns(TdfsWarning, match="4 shards that must be scanned again"):
        index = Index(path)
    assert columns_of(index) == EXPECTED["samples"]
    with pytest.raises(StaleShardError, match=r"b\.parquet"):
        index.read([0])
    assert numbers_of(Index(path, root=folder)) == NUMBERS


def test_a_shard_that_has_changed_gets_no_other_shards_values(path):
    other = pa.table({"n": list(range(6)), "word": ["other"] * 6})
    pq.write_table(other, path.with_name("b.parquet"))
    with pytest.warns(TdfsWarning, match=r"b\.parquet: the shard has changed"):
        index = Index(path)
    with pytest.raises(StaleShardError, match=r"b\.parquet"):
        index.read([0])
    assert IndexedShardDataset(index)[6]["n"] == NUMBERS[6]


def test_damage_is_not_upgraded_into_a_sound_index(path):
    overwrite(path, path.read_bytes().index(b"d.tfrecord.gz/4"), b"e")
    assert "damaged" in tdfs("verify", path, status=1).err


def test_a_damaged_entry_leaves_the_file_as_it_was(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE shard_files SET samples = 7 WHERE name = 'b.parquet'")
    with pytest.raises(IndexFileError, match="damaged"):
        Index(path)
    assert version_of(path) == 2


@pytest.fixture
def first_rules(tmp_path):
    return Path(shutil.copytree(FIXTURES / "format-1-rules", tmp_path / "first"))


def test_a_file_in_a_dot_folder_stays_a_sample(first_rules):
    path = first_rules / "dots.sqlite"
    assert Index(path).read(slice(None)) == [{"txt": b"1"}, {"txt": b"2"}, {"txt": b"3"}]
    assert "No problems" in tdfs("verify", "--deep", path).err


def test_a_wrapped_replay_buffer_gets_its_cursor(first_rules):
    episodes = IndexedShardDataset(first_rules / "buffer.sqlite").episodes()
    assert [episode["t"].tolist() for episode in episodes] == [list(range(3, 11))]
