"""WebDataset's `pipe:` sources."""

import pytest
from torch.utils.data import DataLoader

from indexer.storage.cache import Cache
from tdfs import Index, IndexedShardDataset, StaleShardError, TdfsError, build_index
from tests.support.shards import numbered_tar

SOURCE = "pipe:echo s3cr >> runs; cat s-{0..2}.tar"


@pytest.fixture
def runs(samples, folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda: len((folder / "runs").read_text().split())


def test_each_command_runs_once(runs, samples, tmp_path):
    dataset = IndexedShardDataset(SOURCE)
    assert next(iter(DataLoader(dataset, 30, num_workers=1)))["cls"].tolist() == list(range(30))
    assert build_index(SOURCE, output=tmp_path / "i.sqlite").read(slice(None)) == samples
    assert (runs(), dataset.locate(10).shard) == (3, "s-1.tar")


def test_an_index_file_runs_no_command(runs, samples):
    path = build_index(SOURCE).path
    assert b"s3cr" not in path.read_bytes()
    assert Index(path).read([5]) == [samples[5]]
    Cache().clear()
    with pytest.raises(TdfsError, match="an index keeps no commands"):
        Index(path).read([5])
    assert runs() == 3


@pytest.mark.parametrize("cache_size", ["0", "1GB"])
def test_a_lost_copy_is_fetched_and_checked(cache_size, runs, samples, folder, monkeypatch):
    monkeypatch.setenv("TDFS_CACHE_SIZE", cache_size)
    index = Index(SOURCE)
    Cache().clear()
    numbered_tar(folder / "s-0.tar", range(50, 60))
    assert index.read([25]) == [samples[25]]
    with pytest.raises(StaleShardError, match="no longer prints"):
        index.read([0])
    assert Index(SOURCE).read([0], fields="cls") == [{"cls": b"50"}]


def test_a_command_that_fails(runs):
    with pytest.raises(TdfsError, match=r"s-0\.tar: its command exited with status 3"):
        Index("pipe:cat s-0.tar; exit 3")


def test_a_file_may_be_called_so(folder, monkeypatch):
    monkeypatch.chdir(folder)
    expected = numbered_tar(folder / "a.tar", [1])
    (folder / "a.tar").rename("pipe:a.tar")
    assert Index("pipe:a.tar").read([0]) == Index(folder).read([0]) == expected
