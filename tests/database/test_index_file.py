"""The index file itself: overwritten, damaged, edited, extended, and used across forks."""

import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdfs import (
    Index,
    IndexedShardDataset,
    IndexFileError,
    StaleIndexError,
    TdfsWarning,
    build_index,
)
from tests.support.compare import in_tree
from tests.support.shards import numbered_tar, overwrite, rollout, write_tar
from tests.support.tools import python, tdfs


def sql(path, query):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(query).fetchall()


@pytest.mark.parametrize("keeps_time", [False, True])
@pytest.mark.parametrize(
    "ask", [lambda d: d[15], lambda d: d.where("row = 1"), lambda d: d.get("1")]
)
def test_another_index_copied_over_an_open_one(ask, keeps_time, samples, folder, tmp_path):
    dataset = IndexedShardDataset(build_index(folder, output=tmp_path / "a.sqlite"))
    dataset[0]
    numbered_tar(folder / "s-1.tar", range(10), size=900)
    other = build_index(folder, output=tmp_path / "b.sqlite").path
    assert other.stat().st_size == dataset.index.path.stat().st_size
    overwrite(dataset.index.path, 0, other.read_bytes(), keep_time=keeps_time)
    with pytest.raises(StaleIndexError, match=r"a\.sqlite"):
        ask(dataset)


def test_an_index_that_is_touched_linked_or_restored_goes_on_working(samples, folder, tmp_path):
    index = build_index(folder)
    shutil.copyfile(index.path, tmp_path / "saved")
    for change in (
        os.utime,
        lambda path: os.link(path, tmp_path / "link"),
        lambda path: shutil.copyfile(tmp_path / "saved", path),
        lambda path: (path.unlink(), shutil.rmtree(folder / ".tdfs")),
    ):
        change(index.path)
        assert index.read(slice(None)) == samples


def damage(path, how):
    """In the middle of the records, where opening the index does not look."""
    at = path.read_bytes().index(b"001500")
    overwrite(path, *((at // 4096 * 4096, bytes(4096)) if how == "page" else (at, b"9")))


@pytest.mark.parametrize("how", ["page", "byte"])
@pytest.mark.parametrize("source", ["folder", "index file", "mostly new"])
@pytest.mark.slow
def test_a_damaged_index_is_rebuilt_with_its_options(source, how, folder):
    expected = numbered_tar(folder / "0.tar", range(2000), size=1)
    numbered_tar(folder / "1.tar", range(2100 if source == "mostly new" else 1), size=1)
    path = build_index(folder, columns={"label": "cls"}).path
    damage(path, how)
    with pytest.warns(TdfsWarning, match="damaged.*with the options that it had"):  # noqa: PT031
        if source == "index file":
            index = build_index(path, on_error="skip")
        else:
            numbered_tar(folder / "1.tar", [7, 8])
            index = build_index(folder)
    assert index.read(range(2000)) == expected
    assert IndexedShardDataset(index).where("label = 1500").locate(0).key == "001500"


def test_the_command_mends_a_damaged_index_of_unchanged_shards(folder):
    expected = numbered_tar(folder / "0.tar", range(2000), size=1)
    damage(build_index(folder).path, "page")
    with pytest.raises(IndexFileError, match=r"damaged.*Run `tdfs index`"):
        Index(folder).read(slice(None))
    assert "damaged" in tdfs("index", folder).err
    assert Index(folder).read(slice(None)) == expected


@pytest.mark.filterwarnings("error")
def test_an_index_that_someone_ran_sql_on_is_not_damaged(samples, folder):
    path = build_index(folder).path
    sql(path, "ANALYZE")
    sql(path, "VACUUM")
    added = numbered_tar(folder / "s-3.tar", [30])
    assert "scanned 1 shard" in tdfs("index", folder).err
    assert Index(folder).read([30]) == added


def test_a_refresh_leaves_the_rows_of_other_shards_where_they_are(samples, folder):
    query = "SELECT id, spans FROM records WHERE key = '000025'"
    before = sql(build_index(folder).path, query)
    numbered_tar(folder / "a.tar", [99])
    (folder / "s-0.tar").unlink()
    assert sql(build_index(folder).path, query) == before
    assert sql(folder / "tdfs.sqlite", "SELECT name, first_sample FROM shards") == [
        ("a.tar", 0),
        ("s-1.tar", 1),
        ("s-2.tar", 11),
    ]


@pytest.mark.slow
@settings(max_examples=15)
@given(changes=st.lists(st.tuples(st.integers(0, 4), st.integers(-1, 4)), min_size=2, max_size=7))
def test_any_series_of_refreshes_equals_one_build(changes, new_folder):
    folder = new_folder()
    rollout(9).save(folder / "2.tdz")
    columns = {"step": "step"}
    for turn, (shard, count) in enumerate(changes):
        path = folder / f"{shard}.tar"
        path.unlink(missing_ok=True)
        if count >= 0:
            write_tar(path, {f"d/{n}.txt": b"%d" % turn for n in range(count)})
        refreshed = build_index(folder, columns=columns)
    fresh = build_index(folder, output=folder / "fresh.sqlite", columns=columns)
    assert refreshed.read(slice(None)) == fresh.read(slice(None))
    for view in ("shards", "merged", "samples"):
        assert in_tree(refreshed, view=view) == in_tree(fresh, view=view)
    for table in ("shards", "samples", "members", "parts", "field_totals"):
        query = f"SELECT * FROM {table} ORDER BY 1, 2"
        assert sql(refreshed.path, query) == sql(fresh.path, query)


@pytest.mark.slow
def test_sorting_keys_needs_no_room_in_tmpdir(folder, small_disk):
    names = random.Random(0)
    write_tar(folder / "0.tar", {f"{names.randbytes(45).hex()}.cls": b"" for _ in range(5000)})
    for shard in range(1, 50):
        (folder / f"{shard}.tar").hardlink_to(folder / "0.tar")
    variables = os.environ | {"TMPDIR": str(small_disk), "SQLITE_TMPDIR": str(small_disk)}
    assert "250,000 samples" in tdfs("index", folder, env=variables).err
    query = "SELECT key, number FROM samples ORDER BY key || number"
    assert "set TMPDIR" in tdfs("sql", folder, query, env=variables, status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("work", ["batches", "queries"])
def test_forking_while_another_thread_is_in_sqlite(work, folder):
    numbered_tar(folder / "a.tar", range(2000), size=1)
    code = """
        import os, signal, sys, threading, tdfs
        from indexer import open_snapshot

        index = tdfs.Index(sys.argv[1])
        endless = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(hex(i)) FROM n"
        def work():
            while sys.argv[2] == "batches":
                index.read(range(2000))
            with open_snapshot(index).columns.query(endless):
                pass
        threading.Thread(target=work, daemon=True).start()
        for _ in range(150):
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(index.read([7])[0]["cls"] != b"7")
            if os.waitpid(child, 0)[1]:
                os._exit(1)
        print("no child hung", flush=True)
        os._exit(0)
    """
    assert python(code, folder, work) == "no child hung\n"
