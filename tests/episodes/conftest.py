import pytest

from indexer.reading import fetch as fetching
from tdfs import IndexedShardDataset
from tests.episodes.rollouts import rollout, save


@pytest.fixture
def data():
    return rollout([5, 1, 9, 3, 6])


@pytest.fixture(params=["flat", "batches"])
def dataset(request, folder, data):
    """The same steps in two shards that cut an episode, or in two rows that end with one."""
    parts = data.split([8, 16])
    if request.param == "batches":
        parts = [part[None] for part in data.split([15, 9])]
    return IndexedShardDataset(save(folder, parts))


@pytest.fixture
def reads(monkeypatch):
    """The size of each span of a shard that is asked for."""
    sizes, prepare = [], fetching._GroupReader.prepare

    def counting(reader):
        sizes.extend(size for size in reader._sizes.ravel().tolist() if size)
        prepare(reader)

    monkeypatch.setattr(fetching._GroupReader, "prepare", counting)
    return sizes
