"""How much a store sends, beside what was asked for. The shards have blocks of the largest size."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexer.storage.cache import Cache
from indexer.storage.locations import Access
from indexer.storage.opening import open_origin
from tdfs import Index, build_index
from tests.support.hub import URL
from tests.support.shards import numbered_tar
from tests.support.tables import write_arrow

pytestmark = pytest.mark.slow

ROWS, SIZE = 700, 100_000


def write_tar(folder):
    return [sample["bin"] for sample in numbered_tar(folder / "a.tar", range(ROWS), SIZE)]


def table_writer(write):
    def write_table(folder):
        table = pa.table({"bin": [random.Random(n).randbytes(SIZE) for n in range(ROWS)]})
        write(table.append_column("label", [list(range(ROWS))]), folder)
        return table["bin"].to_pylist()

    return write_table


def as_datasets_does(table, folder):
    import datasets

    images = [{"bytes": data, "path": None} for data in table["bin"].to_pylist()]
    dataset = datasets.Dataset.from_dict({"bin": images, "label": table["label"].to_pylist()})
    dataset.cast_column("bin", datasets.Image()).to_parquet(folder / "a.parquet")


WRITERS = {
    "tar": write_tar,
    "snappy": table_writer(lambda table, to: pq.write_table(table, to / "a.parquet", 100)),
    "datasets": table_writer(as_datasets_does),
    "arrow file": table_writer(lambda table, to: write_arrow(to / "a.arrow", table, 100)),
    "arrow stream": table_writer(lambda table, to: write_arrow(to / "a.arrows", table, 100)),
}


@pytest.mark.parametrize("kind", ["snappy", "datasets"])
def test_parquet_is_indexed_by_its_footer_and_each_row_group_is_fetched_once(kind, hub, folder):
    values = WRITERS[kind](folder)
    hub.push(folder)
    index = build_index(URL)
    assert sum(get.size for get in hub.cdn.take_gets()) < 0.01 * ROWS * SIZE
    assert index.read([150]) == [{"bin": values[150], "label": (150).to_bytes(8, "little")}]
    group_rows = pq.read_metadata(folder / "a.parquet").row_group(0).num_rows
    assert sum(get.size for get in hub.cdn.take_gets()) < 1.1 * group_rows * SIZE
    assert [sample["bin"] for sample in index.read(range(100, 200))] == values[100:200]
    assert hub.cdn.take_gets() == []


@pytest.mark.parametrize("kind", ["tar", "arrow file", "arrow stream"])
def test_indexing_takes_a_shard_once_and_a_sample_about_its_own_bytes(kind, hub, folder):
    values = WRITERS[kind](folder)
    hub.push(folder)
    index = build_index(URL)
    gets = hub.cdn.take_gets()
    assert len(gets) <= 20
    assert sum(get.size for get in gets) < 1.05 * ROWS * SIZE
    assert hub.take_calls() == (2, 1)

    shuffled = random.Random(0).sample(range(ROWS), 64)
    orders = [[shuffled], [[n] for n in shuffled], [range(0, 128, 2)], [[n] for n in range(12)]]
    for batches in orders:
        Cache().clear()
        reader, wanted = Index(index.path), [n for batch in batches for n in batch]
        found = [sample["bin"] for batch in batches for sample in reader.read(batch)]
        assert found == [values[n] for n in wanted]
        gets = hub.cdn.take_gets()
        assert sum(get.size for get in gets) <= 1.5 * len(wanted) * SIZE
        reader.read(sorted(wanted))
        assert hub.cdn.take_gets() == []
    assert hub.take_calls() == (0, 0)


def test_any_ranges_are_right_and_are_fetched_once(folder, server):
    start, data = 200 << 20, random.Random(0).randbytes(600_001)
    with (folder / "a").open("wb") as file:
        file.seek(start)
        file.write(data)
    sizes = st.sampled_from([0, 1, 5000, 16384, 30_000, 50_000, 65536, 100_000])
    offsets = st.integers(0, len(data)) | st.integers(0, 36).map(lambda n: n << 14)
    batches = st.lists(st.lists(st.tuples(offsets, sizes), min_size=1, max_size=4), max_size=4)

    @given(batches, st.booleans())
    def check(batches, prefetches):
        Cache().clear()
        file = open_origin(f"{server.url}/a", Access())
        batches = [[(at, min(size, len(data) - at)) for at, size in batch] for batch in batches]
        for batch in batches:
            spans = [start + at for at, _ in batch], [size for _, size in batch]
            if prefetches:
                file.prefetch(*spans)
            else:
                assert file.read_many(*spans) == [data[at : at + size] for at, size in batch]
        server.take_gets()
        for at, size in (span for batch in batches for span in batch):
            assert file.read(start + at, size) == data[at : at + size]
        assert server.take_gets() == []

    check()
