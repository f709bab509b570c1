"""Compressed shards, and the cache behind those that cannot be entered midway."""

import os
import random
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from indexer.storage.cache import Cache
from tdfs import Index, IndexedShardDataset, TdfsError, build_index
from tests.support.shards import numbered_tar, overwrite, rollout, write_tar
from tests.support.tools import bytes_read, python, run, tdfs

PROGRAMS = {"gz": "gzip", "zst": "zstd", "bz2": "bzip2", "xz": "xz"}


def compress(tar, suffix, piece=1 << 40):
    """As pieces joined with `cat`, which is what the parallel compressors write."""
    data, path = tar.read_bytes(), tar.with_name(f"{tar.name}.{suffix}")
    pieces = (data[start : start + piece] for start in range(0, len(data), piece))
    path.write_bytes(b"".join(run(PROGRAMS[suffix], "-1c", input=p).stdout for p in pieces))
    tar.unlink()
    return path


def wordy_tar(path, megabytes):
    """Text, so that deflate's blocks start at every bit offset and refer back across them."""
    generator = random.Random(0)
    words = [generator.randbytes(4).hex().encode() for _ in range(3000)]
    texts = [b" ".join(generator.choices(words, k=11_000)) for _ in range(10 * megabytes)]
    write_tar(path, {f"{n}.txt": text for n, text in enumerate(texts)})
    return [{"txt": text} for text in texts]


def cached_bytes():
    return sum(entry.size for entry in Cache().entries())


@pytest.mark.parametrize("piece", [1 << 40, 30_000], ids=["one stream", "many"])
@pytest.mark.parametrize("suffix", PROGRAMS)
def test_every_codec(suffix, piece, tmp_path):
    expected = numbered_tar(tmp_path / "a.tar", range(50), size=3000)
    index = Index(compress(tmp_path / "a.tar", suffix, piece))
    order = random.Random(0).sample(range(50), 50)
    assert index.read(order) == [expected[n] for n in order]


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "piece"), [("gz", 1 << 40), ("gz", 3 << 20), ("zst", 1 << 20)])
def test_one_sample_costs_one_block(suffix, piece, tmp_path):
    expected = wordy_tar(tmp_path / "a.tar", 30)
    shard = compress(tmp_path / "a.tar", suffix, piece)
    assert Index(shard).read(slice(None)) == expected
    index = Index(shard)
    before = bytes_read()
    assert index.read([-20]) == [expected[-20]]
    assert bytes_read() - before < shard.stat().st_size / 8
    assert cached_bytes() == 0


def test_compression_is_told_by_content(folder):
    expected = numbered_tar(folder / "a.tar", range(3))
    compress(folder / "a.tar", "gz").rename(folder / "a.tar")
    (folder / "notes.txt").write_text("not a shard")
    compress(folder / "notes.txt", "gz")
    assert Index(folder).read(slice(None)) == expected


@pytest.mark.parametrize("suffix", PROGRAMS)
@pytest.mark.parametrize("fault", ["cut", "flipped"])
def test_damaged_streams_are_refused(suffix, fault, tmp_path):
    numbered_tar(tmp_path / "a.tar", range(50), size=3000)
    shard = compress(tmp_path / "a.tar", suffix)
    size = shard.stat().st_size
    os.truncate(shard, size - 3) if fault == "cut" else overwrite(shard, size // 2, b"????")
    with pytest.raises(TdfsError, match=rf"a\.tar\.{suffix}: at offset \d+: (truncated|damaged)"):
        build_index(shard)


@pytest.fixture
def solid(folder):
    """Four shards that can only be inflated from their start, of about 330 KB each."""
    expected = []
    for shard in range(4):
        expected += numbered_tar(folder / f"{shard}.tar", range(50 * shard, 50 * shard + 50), 3000)
        compress(folder / f"{shard}.tar", "xz")
    return expected


def test_indexing_says_when_the_cache_applies_and_it_can_be_cleared(solid, folder):
    assert (
        "inflated into the disk cache when read (see `tdfs cache`): 4" in tdfs("index", folder).err
    )
    assert "in 4 files" in tdfs("cache").out
    assert "0 B in 0 files" in tdfs("cache", "clear").out
    assert Index(folder).read([0]) == solid[:1]
    assert len(Cache().entries()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("limit", [800_000, 1000, 0])
def test_the_cache_keeps_to_its_limit(limit, solid, folder, monkeypatch):
    monkeypatch.setenv("TDFS_CACHE_SIZE", str(limit))
    index = Index(folder)
    for number in random.Random(0).sample(range(200), 40):
        assert index.read([number, 0]) == [solid[number], solid[0]]
        assert cached_bytes() <= limit


def test_a_cache_that_is_deleted_cut_or_unusable_costs_no_correctness(solid, folder, cache):
    index = Index(folder)
    assert index.read(slice(None)) == solid
    for entry in Cache().entries():
        os.truncate(entry.path, 5000)
    assert index.read(slice(None)) == solid
    shutil.rmtree(cache)
    assert index.read(slice(None)) == solid
    shutil.rmtree(cache)
    cache.write_text("a file in its place")
    assert index.read(slice(None)) == solid


def test_a_full_disk_costs_no_correctness(solid, folder):
    index = build_index(folder)
    Cache().clear()
    code = """
        import resource, signal, sys, tdfs
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        print(tdfs.Index(sys.argv[1]).read([150, 3, 160]))
    """
    assert python(code, index.path).strip() == repr([solid[n] for n in (150, 3, 160)])
    assert cached_bytes() == 0


def _read_and_list_cache(index):
    samples = index.read(slice(None))
    return samples, sorted(os.stat(entry.path).st_ino for entry in Cache().entries())


def test_processes_share_one_inflation(solid, folder):
    index = build_index(folder)
    Cache().clear()
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        results = list(pool.map(_read_and_list_cache, [index] * 4))
    assert len(results[0][1]) == 4
    assert results == [(solid, results[0][1])] * 4


def test_only_the_compressed_leaves_that_are_read_are_inflated(tmp_path):
    saved = rollout(5000)
    saved.save(tmp_path / "a.tdz", compression="deflate")
    batch = IndexedShardDataset(tmp_path / "a.tdz", fields=[("obs", "state")])[[4000, 7]]
    assert torch.equal(batch["obs", "state"], saved["obs", "state"][[4000, 7]])
    assert cached_bytes() == pytest.approx(saved["obs", "state"].nbytes, rel=0.001)


def test_a_full_disk_under_the_cache(folder, small_disk, monkeypatch):
    payload = random.Random(0).randbytes(1_500_000)
    write_tar(folder / "a.tar.xz", {"a.bin": payload, "b.bin": b"last"}, "w:xz")
    monkeypatch.setenv("TDFS_CACHE_DIR", str(small_disk))
    assert Index(folder).read([1, 0]) == [{"bin": b"last"}, {"bin": payload}]
    assert not list(small_disk.glob("data/*"))
