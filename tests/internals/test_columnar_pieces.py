"""Parquet and Arrow under limits so low that small files are cut up as large ones are."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexer.formats.columnar import parquet, reader, snappy
from tdfs import IndexedShardDataset, build_index
from tests.support.tables import (
    WRITERS,
    cached_bytes,
    every_type,
    read,
    rows_in,
    rows_of,
    rows_of_samples,
    write_arrow,
)
from tests.support.tools import bytes_read


@pytest.mark.parametrize("name", WRITERS)
def test_a_batch_of_more_pieces_than_a_process_keeps_open(name, folder, monkeypatch):
    monkeypatch.setattr(reader, "_PIECE_BYTES", 1)
    monkeypatch.setattr(reader, "_MOST_MEMORY", 1)
    WRITERS[name](folder / name, every_type(name))
    rows, expected = [3, 0, 2, 3, 1], rows_of(read(folder / name))
    batch = IndexedShardDataset(folder, as_dict=True).__getitems__(rows)
    assert rows_of_samples(batch) == [expected[row] for row in rows]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_stream_with_dictionaries_is_entered_midway(folder, monkeypatch, is_replaced):
    monkeypatch.setattr(reader, "_MOST_PIECE_ROWS", 18_000)
    words = [
        pa.array(["x", f"y{n if is_replaced else 0}"] * 9000).dictionary_encode() for n in range(40)
    ]
    shard = write_arrow(folder / "a.arrows", pa.table({"word": pa.chunked_array(words)}))
    index = build_index(folder)
    index.read([1])
    before = bytes_read()
    assert index.read([len(index) - 1]) == [{"word": b"y39" if is_replaced else b"y0"}]
    assert bytes_read() - before < shard.stat().st_size / 4


def test_snappy_whose_blocks_do_not_stand_alone_is_left_to_pyarrow(folder, cache, monkeypatch):
    monkeypatch.setattr(snappy, "_BLOCK", 1000)
    table = pa.table({"text": [f"{n} goes on and on. " * 900 for n in range(9)]})
    pq.write_table(table, folder / "a.parquet")
    assert rows_in(folder) == rows_of(table)
    assert cached_bytes(cache) > table.nbytes / 2


@st.composite
def _typed_values(draw, depth=0):
    """An Arrow type, and a strategy for its values."""
    leaves = [
        (pa.int16(), st.integers(-9, 9)),
        (pa.bool_(), st.booleans()),
        (pa.string(), st.text("aé", max_size=2)),
    ]
    shape = draw(st.sampled_from(["leaf", "list", "list", "struct"] if depth < 3 else ["leaf"]))
    if shape == "leaf":
        kind, values = draw(st.sampled_from(leaves))
    else:
        kind, values = draw(_typed_values(depth + 1))
        if shape == "list":
            kind, values = pa.list_(kind), st.lists(values, max_size=2)
        else:
            kind, values = (
                pa.struct({"x": kind, "n": pa.int8()}),
                st.fixed_dictionaries({"x": values, "n": st.just(1)}),
            )
    return kind, (values | st.none()) if draw(st.booleans()) else values


@pytest.mark.slow
@given(data=st.data(), name=st.sampled_from(sorted(WRITERS)))
def test_any_nesting_however_pyarrow_cuts_it(data, name, new_folder, monkeypatch):
    kind, values = data.draw(_typed_values())
    table = pa.table({"v": pa.array(data.draw(st.lists(values, min_size=1, max_size=6)), kind)})
    WRITERS[name](shard := new_folder() / name, table)
    monkeypatch.setattr(parquet, "_MOST_ROWS_PER_ARRAY", 2)
    monkeypatch.setattr(reader, "_MOST_PIECE_ROWS", data.draw(st.integers(1, 3)))
    assert rows_in(shard) == rows_of(table)
