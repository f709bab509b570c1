"""Indexing on executors, on a real Dask cluster, and in parts."""

import os
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from distributed import Client, LocalCluster

from indexer import BuildOptions, Indexer
from tdfs import Index, TdfsError, build_index
from tests.support.shards import numbered_tar, numbered_tars, rollout
from tests.support.tools import tdfs


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as running:
        yield running


@pytest.fixture
def mixed(folder):
    numbered_tars(folder, 11, 5)
    (folder / "z").mkdir()
    rollout(4).save(folder / "z" / "t.tdz")
    return folder


def listing(path):
    """Every sample's place and bytes."""
    with closing(sqlite3.connect(path)) as connection:
        places = connection.execute("SELECT * FROM samples ORDER BY number").fetchall()
    return places, Index(path).read(slice(None))


def part(source, number, total, **options):
    return Indexer(source).update(BuildOptions.of(**options), part=(number, total)).snapshot.path


def merge(indexes, output):
    return Index(Indexer(indexes, output=output).merge().snapshot.path)


@pytest.mark.slow
def test_every_way_of_building_gives_the_same_samples(mixed, cluster, tmp_path):
    paths = {name: tmp_path / f"{name}.sqlite" for name in ("serial", "jobs", "threads", "dask")}
    build_index(mixed, output=paths["serial"], jobs=1)
    build_index(mixed, output=paths["jobs"], jobs=2)
    with ThreadPoolExecutor(3) as threads:
        build_index(mixed, output=paths["threads"], executor=threads)
    tdfs("index", mixed, "-o", paths["dask"], "--scheduler", cluster.scheduler_address)

    parts = [tdfs("index", mixed, "--part", f"{k}/3").out.strip() for k in (2, 0, 1)]
    paths["merged"] = tmp_path / "merged.sqlite"
    tdfs("merge", *parts, "-o", paths["merged"])

    shutil.move(mixed / "s-3.tar", tmp_path)
    build_index(mixed)
    shutil.move(tmp_path / "s-3.tar", mixed)
    paths["refreshed"] = build_index(mixed).path

    expected = listing(paths["serial"])
    assert [sample["cls"] for sample in expected[1][:55]] == [b"%d" % n for n in range(55)]
    assert {name: listing(path) for name, path in paths.items()} == dict.fromkeys(paths, expected)


@pytest.mark.slow
def test_a_dask_worker_killed_midway(folder, cluster):
    samples = numbered_tars(folder, 40, 20)
    with Client(cluster) as client:
        victim = min(client.run(os.getpid).values())

        def kill(done, total):
            if done == 5:
                os.kill(victim, signal.SIGKILL)

        index = build_index(folder, executor=client.get_executor(), jobs=2, progress=kill)
        assert index.read(slice(None)) == samples
        client.wait_for_workers(2)


def test_errors_come_back_from_the_cluster(samples, folder, cluster):
    (folder / "s-1.tar").write_bytes((folder / "s-1.tar").read_bytes()[:3000])
    done = tdfs("index", folder, "--scheduler", cluster.scheduler_address, status=1)
    assert "s-1.tar: at offset" in done.err


def test_a_merge_reads_no_shard_and_takes_empty_parts(samples, folder, tmp_path):
    parts = [part(folder, number, 5, columns={"label": "cls"}) for number in range(5)]
    for shard in folder.glob("*.tar"):
        shard.unlink()
    merged = merge(parts, tmp_path / "all.sqlite")
    rows = merged.sql("SELECT label FROM samples ORDER BY number")
    assert [row["label"] for row in rows] == list(range(30))


def test_whole_indexes_merge_in_the_order_given(tmp_path):
    expected = [numbered_tar(tmp_path / name / "s.tar", [n])[0] for n, name in enumerate("ba")]
    indexes = [build_index(tmp_path / name).path for name in "ba"]
    merged = merge(indexes, tmp_path / "all.sqlite")
    assert (merged.read([0, 1]), merged.locate(0).shard) == (expected, "b/s.tar")
    with pytest.raises(TdfsError, match=r"b/s\.tar: in both"):
        merge([indexes[0], merged.path], tmp_path / "twice.sqlite")


def test_parts_that_do_not_make_a_whole(samples, folder, tmp_path):
    def refuses(indexes, message):
        with pytest.raises(TdfsError, match=message):
            merge(indexes, tmp_path / "all.sqlite")

    first, second, third = (part(folder, number, 3) for number in range(3))
    refuses([first, third], "of 3 parts, missing: part 1")
    refuses([first, second, second, third], "repeated: part 1")
    refuses([first, part(folder, 1, 2)], "one of 2 parts")
    refuses([first, second, third, build_index(folder).path], "not a part")
    refuses([first, second, folder / "s-0.tar"], "not a tdfs index")
    refuses([first, second, part(folder, 2, 3, split="last")], "other options")
    numbered_tar(folder / "s-3.tar", [30])
    refuses([first, second, part(folder, 2, 3, split="first")], "a part of other shards")
    assert not (tmp_path / "all.sqlite").exists()


@pytest.mark.parametrize("text", ["3/3", "1", "0/0"])
@pytest.mark.slow
def test_a_part_that_cannot_be(text, folder):
    assert "K from 0" in tdfs("index", folder, "--part", text, status=2).err


def test_a_cluster_writes_whole_segments(cluster, mixed, tmp_path):
    options = "--scheduler", cluster.scheduler_address, "--segment-samples", "15"
    tdfs("index", mixed, "-o", tmp_path / "index", *options)
    assert len(list(tmp_path.glob("index/*/*.sqlite"))) >= 4
    query = "SELECT * FROM samples ORDER BY number"
    assert list(Index(tmp_path / "index").sql(query)) == list(Index(mixed).sql(query))
