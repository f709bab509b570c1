"""`where` judges one of each group of like samples, and must agree with SQLite on all of them."""

import random
import sqlite3

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from indexer.storage.cache import Cache
from tdfs import IndexedShardDataset, QueryError, build_index

LENGTHS = (17_000, 1, 4_000)  # more than is judged at once
NEAR = [0.3, np.nextafter(0.3, 1), np.nextafter(0.3, 0), -0.3, 0.0, -0.0, 5e-324, 700.0, 2.5]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder, rng, count = tmp_path_factory.mktemp("rows"), np.random.default_rng(0), sum(LENGTHS)
    number = np.arange(count)

    def with_nulls(values):
        return pa.array(values, mask=rng.random(count) < 0.1)

    fields = {
        "score": with_nulls(np.where(number % 9, rng.normal(size=count), rng.choice(NEAR, count))),
        "label": with_nulls(rng.integers(-3, 4, count)),
        "late": pa.array(np.where(number < 17_000, 7, number)),
        "stamp": pa.array(2**60 + rng.integers(0, 1000, count)),
    }
    attached = {
        "width": with_nulls(rng.integers(0, 5000, count)),
        "topic": with_nulls(rng.choice(["cat", "Cat", "dog", ""], count)),
        "gain": pa.array(rng.choice([*NEAR, np.inf, -np.inf], count)),
    }
    shard = np.repeat([f"{at}.parquet" for at in range(len(LENGTHS))], LENGTHS)
    row = np.concatenate([np.arange(length) for length in LENGTHS])
    for name in set(shard):
        pq.write_table(pa.table(fields).filter(shard == name), folder / name)
    keys = [f"{name}/{at}" for name, at in zip(shard, row, strict=True)]
    index = build_index(folder, output=folder / "i.sqlite").attach(
        pa.table({"key": keys} | attached)
    )
    table = pa.table({"number": number, "shard": shard, "row": row} | fields | attached)
    reference = sqlite3.connect(":memory:")
    reference.execute(f"CREATE TABLE samples ({', '.join(table.column_names)})")
    marks = ", ".join("?" * table.num_columns)
    reference.executemany(
        f"INSERT INTO samples VALUES ({marks})", zip(*table.to_pydict().values(), strict=True)
    )
    yield IndexedShardDataset(index, fields=["label"]), reference
    reference.close()


def check(both, condition, *values):
    dataset, reference = both
    expected = reference.execute(f"SELECT number FROM samples WHERE {condition}", values)
    found = dataset.where(condition, *values).column("number")
    assert found.tolist() == [number for (number,) in expected], condition


@pytest.mark.parametrize(
    "condition",
    [
        "late % 2",
        f"stamp > {2**60 + 500}",
        "width / 2 = 350",
        "width > 700 + label",
        "width > - - 700",
        "width - 1 > 700",
        "width > 0x2BC",
        "width IN (700-3, 5)",
        "row NOT IN (700 - -3)",
        "width > NOT 5",
        "label BETWEEN 0 AND width = 1",
        "label IS NOT width = 1",
        "width IS TRUE",
        "width > 700 AND width % 2",
        "700 IN (width, 3)",
        "score > gain",
        "width > (SELECT avg(width) FROM samples)",
        "samples.width > 700",
        "typeof(gain) = 'real' AND \"Width\" <= 7e2",
        "shard = '2.parquet' OR row = 16500 OR number IN (3, 17000)",
        "topic = 'cat' COLLATE NOCASE OR topic IS NULL",
    ],
)
def test_a_condition_agrees_with_sqlite(both, condition):
    check(both, condition)


def test_parameters_divide_the_values_as_written_numbers_do(both):
    check(both, "score > ? AND width NOT BETWEEN ? AND -?", 0.3, 700, -900)
    check(both, "score <= ? OR width = ?", float("inf"), None)
    check(both, "width IN (?2-1, ?1) AND number > ?", 5, 700, 10)


@pytest.mark.parametrize(
    ("condition", "values", "cause"),
    [("30 < width <= 50", (), "Join two"), ("width > -?2 OR ?1", (0, "5"), "compared with text")],
)
def test_what_sqlite_would_misread_is_an_error(both, condition, values, cause):
    with pytest.raises(QueryError, match=cause):
        both[0].where(condition, *values)


def test_no_field_is_read_that_the_scan_would_not_read(folder):
    for name in ("train", "test"):
        pq.write_table(pa.table({"s": ["a", "b"], "hex": [b"", b""]}), folder / f"{name}.parquet")
    dataset = IndexedShardDataset(build_index(folder), split="all")
    assert len(dataset.where("hex(s) = '61'")) == 2
    Cache().clear()
    (folder / "test.parquet").unlink()
    assert len(dataset.where("split = 'train' AND s = 'a'")) == 1


def test_random_conditions_agree_with_sqlite(both):
    choose = random.Random(0).choice

    def constant():
        return choose(["0.3", "-0.3", "0", "700", "2.5", "1", "9e999", "0.30000000000000004"])

    def condition(depth):
        name = choose(["score", "label", "width", "gain", "row"])
        if depth:
            joined = (
                f"{condition(depth - 1)} {choose(['AND', 'OR'])} {condition(choose([0, 0, 1]))}"
            )
            return choose(["{}", "({})", "NOT ({})"]).format(joined)
        sign, negation = choose(["<", "<=", "=", "<>", ">", "IS", "IS NOT"]), choose(["", "NOT"])
        return choose(
            [
                f"{negation} {name} {sign} {constant()}",
                f"{constant()} {sign} {name}",
                f"{name} {negation} BETWEEN {constant()} AND {constant()}",
                f"{name} {negation} IN ({constant()}, {constant()})",
                f"{name} IS {negation} NULL",
                f"topic {negation} LIKE 'c%'",
            ]
        )

    for depth in [0, 1] * 30:
        check(both, condition(depth))
