import pytest

from tests.support.servers import FileServer
from tests.support.shards import numbered_tars


@pytest.fixture
def server(folder):
    with FileServer(folder) as running:
        yield running


@pytest.fixture
def large(folder):
    """Two shards of 4 MB, which is many blocks."""
    return numbered_tars(folder, 2, 200, size=20_000)


@pytest.fixture
def waits(monkeypatch):
    """The delays between tries, which are recorded and not slept."""
    recorded = []
    monkeypatch.setattr("indexer.storage.remote.retries.sleep", recorded.append)
    return recorded
