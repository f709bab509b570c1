"""`locate=True` keeps the places of Parquet's large values in the index."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdfs import IndexedShardDataset, build_index
from tests.support.servers import FileServer


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_values_are_fetched_without_their_row_groups(compression, folder, tmp_path, monkeypatch):
    values = [np.random.default_rng(n).bytes(100_000) for n in range(120)]
    pq.write_table(pa.table({"data": values}), folder / "a.parquet", 60, compression=compression)
    with FileServer(folder) as server:
        index = build_index(f"{server.url}/a.parquet", output=tmp_path / "i.sqlite", locate=True)
        monkeypatch.setenv("TDFS_CACHE_DIR", str(tmp_path / "another machine"))
        server.take_gets()
        assert IndexedShardDataset(index.path)[[70, 3]]["data"] == [values[70], values[3]]
        assert 200_000 < sum(request.size for request in server.take_gets()) < 2_000_000
