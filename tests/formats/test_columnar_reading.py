"""What Parquet and Arrow shards cost to read, and what happens when they are not as indexed."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from tdfs import Index, IndexedShardDataset, ShardError, build_index
from tests.support.servers import FileServer
from tests.support.shards import overwrite
from tests.support.tables import (
    cached_bytes,
    photos,
    rows_in,
    rows_of,
    rows_of_samples,
    write_arrow,
)
from tests.support.tools import bytes_read, tdfs


def write(path, table, rows=None):
    if path.suffix == ".parquet":
        pq.write_table(table, path, rows)
    else:
        write_arrow(path, table, rows)


def with_repeats_and_nulls(table):
    values = table["photo"].to_pylist()
    values[3], values[4], values[5] = values[1], None, b""
    return table.set_column(1, "photo", [values])


@pytest.mark.parametrize("compression", ["snappy", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "write_page_index": True},
        {
            "data_page_version": "2.0",
            "use_dictionary": False,
            "write_batch_size": 3,
            "data_page_size": 1,
        },
        {"dictionary_pagesize_limit": 200_000, "write_batch_size": 2},
    ],
    ids=["dictionary", "plain", "version 2", "dictionary and then plain"],
)
def test_a_large_value_costs_about_its_own_bytes(folder, cache, compression, options):
    table = with_repeats_and_nulls(photos(24))
    pq.write_table(table, folder / "a.parquet", 12, compression=compression, **options)
    index = build_index(folder)
    assert rows_in(index) == rows_of(table)
    assert cached_bytes(cache) < table.nbytes / 100
    before = bytes_read()
    (found,) = index.read([17], fields=["photo"])
    assert bytes_read() - before < len(found["photo"]) + (130 << 10)


def test_long_text_that_compresses_is_read_in_place(folder, cache):
    words = np.random.default_rng(0).choice(["the", "cat", "sat", "on", "a", "mät"], (20, 9000))
    table = pa.table({"text": [" ".join(row) for row in words]})
    pq.write_table(table, folder / "a.parquet")
    assert rows_in(folder) == rows_of(table)
    assert cached_bytes(cache) < table.nbytes / 100


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zstd"},
        {"use_dictionary": False, "column_encoding": {"photo": "DELTA_BYTE_ARRAY"}},
    ],
    ids=["zstd", "delta"],
)
def test_any_other_chunk_is_decoded_once(folder, options):
    pq.write_table(table := photos(12), folder / "a.parquet", 4, **options)
    assert rows_in(folder) == rows_of(table)
    index, before = Index(folder), bytes_read()
    index.read([7])
    assert bytes_read() - before < table.nbytes / 2


def test_columns_are_read_with_the_cache_turned_off(folder, monkeypatch):
    monkeypatch.setenv("TDFS_CACHE_SIZE", "0")
    pq.write_table(table := photos(6, size=9), folder / "a.parquet", 2)
    assert IndexedShardDataset(folder)[[5, 0, 3]]["id"] == ["0005", "0000", "0003"]
    assert rows_in(folder) == rows_of(table)


@pytest.mark.parametrize("name", ["a.arrow", "a.arrows"])
def test_large_values_of_arrow_are_not_cached(folder, cache, name):
    write_arrow(folder / name, table := with_repeats_and_nulls(photos(9)), 4)
    assert rows_in(folder) == rows_of(table)
    assert cached_bytes(cache) < table.nbytes / 100


@pytest.mark.parametrize("name", ["a.arrow", "a.arrows"])
def test_a_small_column_does_not_cost_a_whole_arrow_file(folder, name):
    table = photos(40).append_column("is_odd", [[bool(n % 2) for n in range(40)]])
    write_arrow(folder / name, table, 4)
    index, before = build_index(folder), bytes_read()
    assert index.read([39], fields=["is_odd"]) == [{"is_odd": b"\1"}]
    assert bytes_read() - before < table.nbytes / 10


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.arrows"])
def test_indexing_reads_no_values(folder, tmp_path, name):
    write(folder / name, table := photos(100), 10)
    build_index(folder, output=tmp_path / "with everything imported", jobs=1)
    before = bytes_read()
    assert len(build_index(folder, jobs=1)) == 100
    assert bytes_read() - before < table.nbytes / 10


def test_the_index_has_nothing_for_each_row_or_each_set_of_nulls(folder, tmp_path):
    is_null = np.random.default_rng(0).random((40, 20_000)) < 0.3
    columns = {f"n{n}": pa.array(np.arange(20_000), mask=mask) for n, mask in enumerate(is_null)}
    table = pa.table({"text": list(map(str, range(20_000))), **columns})
    pq.write_table(table, folder / "a.parquet", 3000)
    pq.write_table(table[:1], tmp_path / "one.parquet")
    index = build_index(folder)
    assert index.path.stat().st_size <= build_index(tmp_path / "one.parquet").path.stat().st_size
    rows = [19_999, 3000, 2999, 3000]
    batch = IndexedShardDataset(index, as_dict=True).__getitems__(rows)
    assert rows_of_samples(batch) == rows_of(table.take(rows))


def test_a_row_of_remote_text_costs_a_small_share_of_the_file(folder):
    text = [raw.tobytes().hex() for raw in np.random.default_rng(0).random((60_000, 25))]
    pq.write_table(
        pa.table({"text": text}), shard := folder / "a.parquet", 1000, compression="zstd"
    )
    with FileServer(folder) as server:
        assert IndexedShardDataset(f"{server.url}/a.parquet")[7000]["text"] == text[7000]
        assert sum(get.size for get in server.take_gets()) < 0.05 * shard.stat().st_size


def test_a_batch_from_shards_that_differ_in_their_columns_and_storage(folder):
    tables = [with_repeats_and_nulls(photos(6, 6 * n, size=9000)) for n in range(4)]
    tables[1] = tables[1].drop_columns("label")
    for table, codec in zip(tables, ["snappy", "none", "zstd"], strict=False):
        pq.write_table(table, folder / f"{table['id'][0]}.parquet", 4, compression=codec)
    write_arrow(folder / "0018.arrow", tables[3], 4)
    expected = [row for table in tables for row in rows_of(table)]
    rows = np.random.default_rng(0).integers(24, size=60).tolist()
    dataset = IndexedShardDataset(folder, as_dict=True)
    for _epoch in range(2):
        assert rows_of_samples(dataset.__getitems__(rows)) == [expected[row] for row in rows]


def test_by_url_and_compressed_and_in_workers(folder):
    pq.write_table(photos(8), folder / "a.parquet", 3)
    write_arrow(folder / "b.arrows", photos(4, 8), 3, compression="zstd")
    (folder / "c.parquet.gz").write_bytes(gzip.compress((folder / "a.parquet").read_bytes(), 1))
    expected = pa.concat_tables([photos(12), photos(8)])
    with FileServer(folder) as server:
        urls = [f"{server.url}/{name}" for name in ("a.parquet", "b.arrows", "c.parquet.gz")]
        loader = DataLoader(IndexedShardDataset(urls, as_dict=True), 7, num_workers=2)
        assert [p for batch in loader for p in batch["photo"]] == expected["photo"].to_pylist()


def test_a_file_of_the_same_size_whose_values_have_moved_is_located_again(folder):
    def rewrite(sizes):
        table = pa.table({"v": [bytes(size) for size in (400_000, *sizes, 900_000)]})
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(table, folder / "a.parquet", **options)

    rewrite([5000, 6000])
    index = build_index(folder).path
    assert Index(index).read([1]) == [{"v": bytes(5000)}]
    rewrite([6000, 5000])
    assert Index(index).read([1]) == [{"v": bytes(6000)}]


def test_a_damaged_page_with_a_checksum_gives_no_other_value(folder):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"n": range(100_000)}), shard := folder / "a.parquet", **options)
    index = build_index(folder).path
    overwrite(shard, shard.read_bytes().index((9000).to_bytes(8, "little")), b"\7", keep_time=True)
    with pytest.raises(ShardError, match="checksum") as raised:
        Index(index).read([9000])
    assert raised.value.shard == str(shard)
    assert "checksum" in tdfs("verify", "--deep", index, status=1).out


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_an_encrypted_file_is_refused_by_name(folder, plaintext_footer):
    from pyarrow.parquet import encryption

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return key.hex()

    settings = encryption.EncryptionConfiguration(
        "f", column_keys={"k": ["photo"]}, plaintext_footer=plaintext_footer
    )
    properties = encryption.CryptoFactory(lambda _: Keys()).file_encryption_properties(
        encryption.KmsConnectionConfig(), settings
    )
    pq.write_table(photos(2), folder / "a.parquet", encryption_properties=properties)
    with pytest.raises(ShardError, match=r"(?i)a\.parquet.*(en|de)crypt"):
        build_index(folder)


def test_a_stream_cut_between_batches_is_noted(folder):
    shard = write_arrow(folder / "a.arrows", photos(2, size=9))
    (folder / "b.arrows").write_bytes(shard.read_bytes() * 2)
    shard.write_bytes(shard.read_bytes()[:-8])
    said = tdfs("index", folder)
    assert "Arrow streams with no end mark" in said.out + said.err
    assert "Arrow streams with other data after their end" in said.out + said.err
