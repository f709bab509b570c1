"""Shards on a real HTTP server, with and without faults."""

import json
import os
import pickle
import random
import shutil
import sys
import threading
import traceback
import zipfile

import pytest
import tensordict
import zstandard
from torch.utils.data import DataLoader

from indexer.storage.cache import Cache
from indexer.storage.remote.http import page_entries
from tdfs import Index, IndexedShardDataset, StaleShardError, TdfsError, build_index, mount
from tests.support.compare import in_tree, plain
from tests.support.servers import FileServer
from tests.support.shards import numbered_tar, overwrite, rollout, write_zip
from tests.support.tools import FIXTURES, run, tdfs

SIGNATURE = "X-Sig=s3cr%2Fet&e=1"


def indexed(server, tmp_path, source="s-{0..1}.tar", **options):
    """The index file, with nothing left in the cache or the server's log."""
    path = build_index(f"{server.url}/{source}", output=tmp_path / "i.sqlite", **options).path
    Cache().clear()
    server.take_gets()
    return path


@pytest.mark.parametrize("source", ["s-{0..2}.tar", "", "s-*.tar", "**/*.tar"])
@pytest.mark.slow
def test_lists_prefixes_and_globs(source, samples, folder, server):
    (folder / "README.md").write_text("not a shard")
    (folder / "s-0.parquet").write_bytes(b"PAR1" * 100)
    index = Index(f"{server.url}/{source}")
    assert index.read(range(len(index))) == samples
    assert index.locate(29).shard == "s-2.tar"


def test_names_are_unescaped_and_formats_told_by_content(folder, server):
    expected = numbered_tar(folder / "a b%é" / "c?#.tar", [1])
    (folder / "a b%é" / "c?#.tar").rename(folder / "a b%é" / "c?#")
    index = Index(f"{server.url}/")
    assert (index.read([0]), index.locate(0).shard) == (expected, "a b%é/c?#")


def test_a_tar_is_scanned_in_a_few_requests(large, server):
    build_index(f"{server.url}/s-0.tar")
    assert len(server.take_gets()) < 10


def test_a_tdz_costs_its_directory_and_headers(folder, server):
    saved = rollout(200_000)
    saved.save(folder / "a.tdz")
    dataset = IndexedShardDataset(f"{server.url}/a.tdz")
    assert plain(dataset[[199_999, 5]]) == plain(saved[[199_999, 5]])
    assert sum(get.size for get in server.take_gets()) < (folder / "a.tdz").stat().st_size / 30


def test_a_sample_costs_one_small_request(large, server, tmp_path):
    assert Index(indexed(server, tmp_path)).read([250]) == [large[250]]
    (get,) = server.take_gets()
    assert get.size < 3 * 20_000


def test_close_ranges_are_merged(large, server, tmp_path):
    assert Index(indexed(server, tmp_path)).read(range(60, 0, -2)) == large[60:0:-2]
    assert len(server.take_gets()) == 1


def test_a_batchs_requests_wait_together(large, server, tmp_path):
    index = Index(indexed(server, tmp_path))
    server.before_get = threading.Barrier(40, timeout=30).wait
    assert index.read(range(0, 400, 10)) == large[::10]
    assert len(server.take_gets()) == 40


@pytest.mark.slow
@pytest.mark.parametrize("honours_range", [True, False])
def test_a_second_epoch_makes_no_data_request(honours_range, large, server, tmp_path):
    server.honours_range = honours_range
    dataset = IndexedShardDataset(indexed(server, tmp_path), decode=False)
    assert dataset[0]["bin"] == large[0]["bin"]  # the workers inherit a live client
    for _epoch in range(2):
        server.take_gets()
        batches = list(DataLoader(dataset, 32, shuffle=True, num_workers=2))
        found = {row["cls"]: row["bin"] for batch in batches for row in batch}
        assert found == {sample["cls"]: sample["bin"] for sample in large}
    assert server.take_gets() == []
    Cache().clear()
    assert dataset[399]["bin"] == large[399]["bin"]


@pytest.mark.slow
@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("size", ["0", "300KB"])
def test_a_small_cache_costs_only_speed(size, honours_range, large, server, cache, monkeypatch):
    monkeypatch.setenv("TDFS_CACHE_SIZE", size)
    server.honours_range = honours_range
    chosen = random.Random(0).sample(range(400), 50)
    assert Index(f"{server.url}/").read(chosen) == [large[number] for number in chosen]
    assert sum(file.stat().st_size for file in cache.glob("data/*")) <= 300_000


def test_damaged_blocks_in_the_cache_are_fetched_again(large, server, cache, tmp_path):
    index = Index(indexed(server, tmp_path))
    index.read([7])
    for block in cache.glob("data/*"):
        overwrite(block, 9000, b"damage")
    assert index.read([7]) == [large[7]]


@pytest.mark.slow
def test_every_format_reads_as_it_does_locally(folder, server, tmp_path):
    numbered_tar(folder / "a.tar", range(150), size=20_000)
    raw = (folder / "a.tar").read_bytes()
    frames = (zstandard.compress(raw[at : at + 200_000]) for at in range(0, len(raw), 200_000))
    (folder / "b.tar.zst").write_bytes(b"".join(frames))
    (folder / "c.tar.zst").write_bytes(zstandard.compress(raw))
    run("gzip", "-k1", folder / "a.tar")
    write_zip(folder / "d.zip", {f"{n}.txt": b"%d" % n for n in range(300)}, zipfile.ZIP_DEFLATED)
    rollout(50).save(folder / "e.tdz", compression="deflate")
    shutil.copytree(FIXTURES / "mds", folder / "mds")
    local, remote = Index(folder), Index(f"{server.url}/")
    order = random.Random(0).sample(range(len(local)), len(local))
    assert (len(remote), remote.read(order)) == (len(local), local.read(order))
    assert in_tree(remote, "e.tdz") == in_tree(local, "e.tdz")

    blocks = Index(indexed(server, tmp_path, "{a.tar.gz,b.tar.zst}"))
    assert blocks.read([75, 225]) == local.read([75, 75])
    assert sum(get.size for get in server.take_gets()) < len(raw) * 0.6


def test_an_mds_manifest_names_its_shards(folder, server):
    manifests = (FIXTURES / "mds").glob("*/index.json")
    source = next(
        m.parent for m in sorted(manifests) if len(json.loads(m.read_text())["shards"]) > 1
    )
    shutil.copytree(source, folder / "m")
    assert len(Index(f"{server.url}/m/index.json")) == len(Index(folder))
    max((folder / "m").rglob("shard*")).unlink()
    with pytest.raises(TdfsError, match=r"shard.*404"):
        Index(f"{server.url}/m/")


@pytest.mark.slow
@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "short", "stall"])
def test_passing_faults_are_retried(fault, honours_range, large, server, tmp_path, monkeypatch):
    monkeypatch.setenv("TDFS_TIMEOUT", "0.5")
    index = Index(indexed(server, tmp_path))
    server.honours_range = honours_range
    server.faults.extend([fault] if honours_range else [None, None, None, fault])
    assert index.read([199]) == [large[199]]
    assert not server.faults


def test_retries_end(large, server, tmp_path, monkeypatch):
    monkeypatch.setenv("TDFS_RETRIES", "2")
    index = Index(indexed(server, tmp_path))
    server.faults.extend([503] * 3)
    with pytest.raises(TdfsError, match=r"s-0.tar: gave up after 3 tries: 503"):
        index.read([5])
    assert index.read([5]) == [large[5]]


def test_a_passing_fault_is_never_recorded_as_a_bad_shard(samples, server, monkeypatch):
    monkeypatch.setenv("TDFS_RETRIES", "0")
    server.faults.append(503)
    with pytest.raises(TdfsError, match="503"):
        build_index(f"{server.url}/s-0.tar", on_error="skip")


@pytest.mark.slow
@pytest.mark.parametrize(("status", "name"), [(403, "Forbidden"), (404, "Not Found")])
def test_refusals_fail_at_once(status, name, large, server, tmp_path):
    index = Index(indexed(server, tmp_path))
    server.faults.append(status)
    with pytest.raises(TdfsError, match=f"s-0.tar: {status} {name}"):
        index.read([5])
    assert len(server.take_gets()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("change", ["one byte", "longer", "shorter"])
def test_a_replaced_object_is_stale(change, is_open, large, folder, server, tmp_path):
    index = Index(indexed(server, tmp_path))
    if is_open:
        index.read([0])
    if change == "one byte":
        overwrite(folder / "s-0.tar", 500_000, b"x")
    else:
        numbered_tar(folder / "s-0.tar", range(300 if change == "longer" else 3), size=20_000)
    with pytest.raises(StaleShardError, match=r"s-0\.tar"):
        index.read([150])
    assert index.read([300]) == [large[300]]
    assert "s-0.tar: changed" in tdfs("verify", index.path, status=1).out
    assert "scanned 1 shard" in tdfs("index", f"{server.url}/s-{{0..1}}.tar", "-o", index.path).err


def test_without_tags_a_change_shows_in_the_sampled_blocks(samples, folder, server, tmp_path):
    server.sends_tags = False
    path = indexed(server, tmp_path)
    assert Index(path).read([3]) == [samples[3]]
    numbered_tar(folder / "s-0.tar", range(50, 60))
    with pytest.raises(StaleShardError):
        Index(path).read([3])


@pytest.mark.slow
def test_signatures_stay_out_of_files_and_messages(samples, server, cache, tmp_path):
    server.required_query = SIGNATURE
    signed = f"{server.url}/s-{{0..2}}.tar?{SIGNATURE}".replace("//", "//me:s3cr@")
    index = pickle.loads(pickle.dumps(build_index(signed, output=tmp_path / "i.sqlite", jobs=2)))
    assert index.read([25]) == [samples[25]]
    said = [
        tdfs("cat", signed, "nothing", status=1).err,
        tdfs("locate", signed, "nothing", status=1).err,
        tdfs("info", signed.replace("0..2", "0..3"), status=1).err,
        tdfs("cat", index.path, "s-0.tar/000000.cls", status=1).err,
    ]
    assert "s-3.tar: 404" in said[2]
    assert "403 Forbidden" in said[3]
    kept = [file.read_bytes() for file in (index.path, *cache.rglob("*")) if file.is_file()]
    assert not any(b"s3cr" in text for text in [*kept, *map(str.encode, said)])
    assert Index(index.path, root=f"{server.url}?{SIGNATURE}").read([4]) == [samples[4]]

    server.required_query = "X-Sig=renewed"
    assert "unchanged" in tdfs("index", f"{server.url}/s-{{0..2}}.tar?X-Sig=renewed").err


def test_a_traceback_holds_no_signature(folder, monkeypatch):
    monkeypatch.setenv("TDFS_RETRIES", "0")
    with FileServer(folder) as gone:
        url = f"{gone.url}/a.tar?{SIGNATURE}"
    with pytest.raises(TdfsError, match=r"a\.tar: gave up") as caught:
        Index(url)
    assert "s3cr" not in "".join(traceback.format_exception(caught.value))


def test_urls_that_differ_in_their_queries_alone(samples, server):
    index = Index(f"{server.url}/s-0.tar?id={{1,2}}")
    assert [index.locate(number).shard for number in (0, 10)] == ["s-0.tar", "s-0.tar~2"]
    assert {get.path for get in server.take_gets()} == {"/s-0.tar?id=1", "/s-0.tar?id=2"}


@pytest.mark.slow
def test_storage_options_reach_spawned_workers(samples, server):
    server.required_header = "Bearer s3cr"
    options = {"http": {"headers": {"Authorization": "Bearer s3cr"}}, "s3": {"anon": True}}
    dataset = IndexedShardDataset(f"{server.url}/", storage_options=options)
    Cache().clear()
    loader = DataLoader(dataset, 30, num_workers=1, multiprocessing_context="spawn")
    assert next(iter(loader))["cls"].tolist() == list(range(30))
    assert b"s3cr" not in dataset.index.path.read_bytes()


def test_an_index_uploaded_with_its_shards_is_fetched_once(large, folder, server):
    build_index(folder)
    for _ in range(2):
        assert Index(f"{server.url}/tdfs.sqlite").read([399, 3]) == [large[399], large[3]]
    assert [get.path for get in server.take_gets()].count("/tdfs.sqlite") == 1
    numbered_tar(folder / "s-2.tar", [7])
    build_index(folder)
    assert len(Index(f"{server.url}/tdfs.sqlite")) == 401
    (folder / "page.sqlite").write_text("<html>")
    with pytest.raises(TdfsError, match=f"{server.url}/page.sqlite: not a tdfs index"):
        Index(f"{server.url}/page.sqlite")


@pytest.mark.slow
def test_the_mount_and_cat(large, folder, server, mountpoint, tmp_path):
    rollout(5).save(folder / "t.tdz")
    server.required_query = SIGNATURE
    source = f"{server.url}/?{SIGNATURE}"
    assert tdfs("cat", source, "s-1.tar/000300.bin").stdout == large[300]["bin"]
    with mount(source, mountpoint):
        assert (mountpoint / "s-0.tar" / "000100.bin").read_bytes() == large[100]["bin"]
        assert plain(tensordict.load(mountpoint / "t.tdz")) == plain(rollout(5))


def test_a_missing_extra_is_named(server):
    code = "import sys, tdfs; sys.modules['aiohttp'] = None; tdfs.Index(sys.argv[1])"
    done = run(sys.executable, "-c", code, f"{server.url}/a.tar", check=False)
    assert b"tdfs[http]" in done.stderr


def test_an_index_is_not_written_to_a_url(samples, folder, server):
    assert "local file" in tdfs("index", folder, "-o", f"{server.url}/i.sqlite", status=1).err


def test_links_as_servers_write_them():
    page = """
        <link href="style.css"><a href="../">up</a> <a href="?C=M;O=A">sort</a> <a href="#top">
        <a href="a.tar?download=1"> <a href=b.tar class=f> <A HREF="it's&amp;.tar"> <a href='sub/'>
        <a href="/data/c.tar"> <a href="/other/d.tar"> <a href="mailto:root@localhost">
        <a href="//[">
    """
    found = page_entries("http://127.0.0.1/data/", page)
    assert found == ["a.tar", "b.tar", "c.tar", "it's&.tar", "sub/"]


def test_an_empty_file_among_the_shards(samples, folder, server):
    (folder / "_SUCCESS").touch()
    assert len(Index(f"{server.url}/")) == len(samples)


def test_a_new_time_alone_is_no_error(samples, folder, server, tmp_path):
    server.sends_tags, server.sends_times = False, True
    path = indexed(server, tmp_path)
    os.utime(folder / "s-0.tar", (1, 1))
    assert Index(path).read([3]) == [samples[3]]
    numbered_tar(folder / "s-0.tar", range(50, 60))
    os.utime(folder / "s-0.tar", (2, 2))
    with pytest.raises(StaleShardError):
        Index(path).read([3])
