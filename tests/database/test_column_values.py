"""What columns hold, what SQL makes of it, and what both cost."""

import json
import math
import sqlite3
import tracemalloc
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tdfs import IndexedShardDataset, QueryError, TdfsWarning, build_index
from tests.support.shards import numbered_tar, rollout, write_tar
from tests.support.tools import tdfs

LARGE = [2**63 - 1, 2**63, 2**63 + 1, 10**19, 2**64 - 1, 0]


def with_values(folder, values):
    members = {f"{n}.json": json.dumps({"v": value}).encode() for n, value in enumerate(values)}
    write_tar(folder / "a.tar", members)
    return IndexedShardDataset(build_index(folder, columns={"v": "json.v"}))


@pytest.mark.filterwarnings("error")
def test_unsigned_64_bit_values_are_exact(folder):
    dataset = with_values(folder, LARGE)
    assert (dataset.column("v").dtype, dataset.column("v").tolist()) == ("uint64", LARGE)
    for value in LARGE:
        assert dataset.where("v = ?", value).column("v").tolist() == [value]
        assert dataset.where(f"v < {value}").column("v").tolist() == [v for v in LARGE if v < value]


@pytest.mark.filterwarnings("ignore::tdfs.TdfsWarning")
@given(
    values=st.lists(st.integers(-(2**63), 2**70) | st.none(), min_size=1)
    | st.lists(
        st.integers(-9, 9) | st.floats(-9, 9) | st.none() | st.sampled_from("ab"), min_size=1
    )
)
@pytest.mark.slow
def test_a_column_gives_its_values_back(values, new_folder):
    column = with_values(new_folder(), values).column("v")
    if column.dtype == float:
        values = [None if value is None else float(value) for value in values]
    assert [
        None if v is None or (v != v and math.isnan(v)) else v for v in column.tolist()
    ] == values


@pytest.mark.parametrize(
    "condition",
    [
        '"scroe" > 0.3',
        'v > "scroe"',
        '"scroe" = 1',
        '"scroe" = "other"',
        '"scroe" IS NOT NULL',
        '"scroe" IN (1, 2)',
        '"scroe" = abs(v)',
        'length("scroe") = 5',
        'key = "1" AND "scroe"',
        'v IN (SELECT "scroe" FROM shards)',
    ],
)
def test_a_quoted_name_that_is_no_column(condition, folder):
    with pytest.raises(QueryError, match=r"no such column: scroe.*size, v"):
        with_values(folder, [0, 1]).where(condition)


@pytest.mark.parametrize(
    "condition",
    [
        'key = "1"',
        '"1" == "key"',
        'key IN ("1", "7")',
        'key NOT LIKE "0%"',
        'samples.key IS NOT "0"',
    ],
)
def test_quoted_text_that_is_matched_against_a_column(condition, folder):
    dataset = with_values(folder, [0, 1])
    with pytest.warns(TdfsWarning, match="is no column, so it is taken as text"):
        assert dataset.where(condition).column("v").tolist() == [1]


@pytest.mark.filterwarnings("error")
def test_quotes_that_mean_what_they_say(folder):
    condition = """"v" = 1 AND key <> 'say "hi"' /* "a" */ -- "b\""""
    assert with_values(folder, [0, 1]).where(condition).column("V").tolist() == [1]


def test_commands_refuse_a_quoted_name_that_is_no_column(folder, tmp_path):
    with_values(folder, [0, 1])
    packed = tdfs("pack", folder, tmp_path / "o.tar", "--where", '"score" > 0.3', status=1)
    listed = tdfs("sql", folder, 'SELECT "score" FROM samples', status=1)
    assert all("no such column: score" in done.err for done in (packed, listed))


@pytest.mark.parametrize("name", ["0.tar", "0.tdz"])
@pytest.mark.slow
def test_any_client_filters_by_equality_in_linear_steps(name, folder):
    def steps(shards):
        for shard in range(1, shards):
            if not (path := folder / f"{shard}{name}").exists():
                path.hardlink_to(folder / name)
        counted = []
        with closing(sqlite3.connect(build_index(folder, columns={"v": field}).path)) as database:
            database.set_progress_handler(lambda: counted.append(1), 100)
            assert (
                len(database.execute("SELECT number FROM samples WHERE v = 1").fetchall()) == shards
            )
        return len(counted)

    field = "cls" if name == "0.tar" else "step"
    numbered_tar(folder / name, range(3)) if field == "cls" else rollout(3).save(folder / name)
    assert steps(100) * 4.5 > steps(400)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_taking_a_column_holds_few_large_fields_at_once(folder):
    text = json.dumps({"v": 1, "rest": "x" * 1_000_000}).encode()
    write_tar(folder / "a.tar", {f"{n}.json": text for n in range(60)})
    assert peak_bytes(lambda: build_index(folder, columns={"v": "json.v"})) < 25_000_000


@pytest.mark.slow
def test_a_numeric_column_takes_no_object_for_each_sample(folder):
    rollout(100_000, first=1000).select("step").save(folder / "a.tdz")
    dataset = IndexedShardDataset(build_index(folder, columns={"step": "step"}))
    assert peak_bytes(lambda: dataset.column("step")) < 25 * len(dataset)


@pytest.fixture
def forty(folder):
    for shard in range(40):
        numbered_tar(folder / f"{shard}.tar", [shard])
    return folder


def test_a_mistyped_column_stops_the_build_early(forty):
    done = []
    with pytest.raises(QueryError, match=r"label=clss names no field.*Did you mean 'cls'"):
        build_index(forty, columns={"label": "clss"}, progress=lambda n, _: done.append(n))
    assert done == [0]


@pytest.mark.parametrize(("shard", "field", "warnings"), [(39, "cls2", 0), (2, "txt", 1)])
def test_a_column_that_only_a_later_shard_has(shard, field, warnings, forty, recwarn):
    write_tar(forty / f"{shard}.tar", {f"a.{field}": b"5" if field == "cls2" else b"five"})
    dataset = IndexedShardDataset(build_index(forty, columns={"rare": field}))
    assert dataset.where("rare IS NOT NULL").column("number").tolist() == [shard]
    assert sum("Indexing goes on" in str(w.message) for w in recwarn) == warnings


def test_the_command_says_which_columns_it_drops(samples, folder):
    build_index(folder, columns={"a": "cls", "b": "cls"})
    assert "these are gone: a\n" in tdfs("index", folder, "--column", "b=cls").err


def test_a_tuple_is_a_nested_key(folder):
    saved = rollout(3)
    saved["obs", "n"] = saved["step"] * 2
    saved.save(folder / "a.tdz")
    index = build_index(folder, columns={"n": ("obs", "n")})
    assert IndexedShardDataset(index).column("n").tolist() == [0, 2, 4]
    assert index.read([1], fields=("obs", "n")) == [
        {"obs/n": saved["obs", "n"][1].numpy().tobytes()}
    ]


def test_the_size_of_a_row_that_its_format_reads(folder):
    texts, sizes = ["", "é" * 5, None, "x" * 70_000], [8, 18, 8, 70_008]
    pq.write_table(pa.table({"n": [1, 2, 3, 4], "text": texts}), folder / "a.parquet")
    index = build_index(folder)
    dataset = IndexedShardDataset(index)
    assert [row["size"] for row in index.sql("SELECT * FROM samples")] == sizes
    assert dataset.column("size").tolist() == sizes
    assert dataset.where("size = 18").column("row").tolist() == [1]
    assert dataset.with_columns("size")[[3, 1]]["size"].tolist() == [70_008, 18]


def test_a_query_may_name_any_of_many_columns(samples, folder):
    keys = [f"{n:06}" for n in range(30)]
    table = pa.table({"key": keys} | {f"c{c}": range(c, c + 30) for c in range(900)})
    index = build_index(folder).attach(table)
    assert IndexedShardDataset(index).where('"C899" - c1 = 898 AND c5 = 7').locate(0).key == keys[2]
    (row,) = index.sql("SELECT * FROM samples WHERE number = 1")
    assert list(row.values())[5:] == list(range(1, 901))
