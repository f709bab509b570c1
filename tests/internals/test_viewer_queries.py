"""A column's bars, each of which must count what its condition finds; and searches that stop."""

import tempfile
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from indexer import open_snapshot
from tdfs import QueryError, build_index
from tdfs.viewer import distributions
from tdfs.viewer.distributions import estimated_distribution, exact_distribution
from tdfs.viewer.listing import Search
from tests.support.shards import write_tar


def snapshot_with(folder, name, values):
    keys = list(map(str, range(len(values))))
    write_tar(folder / "a.tar", {f"{key}.bin": b"" for key in keys})
    return open_snapshot(build_index(folder).attach(pa.table({"key": keys, name: values})))


VALUES = [
    st.integers(-(2**63), 2**63 - 1),
    st.integers(0, 30),
    st.floats(),
    st.text(),
    st.datetimes(),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tdfs.TdfsWarning")
@settings(max_examples=20)
@given(
    st.sampled_from(VALUES).flatmap(
        lambda kind: st.lists(st.none() | kind, min_size=1, max_size=30)
    ),
    st.sampled_from(["score", "order", "two words", 'a"b', "null", "current_date"]),
)
@example(["x" * 300 + "a", "x" * 300 + "b", "it's", "a\nb"], "score")
@example([datetime(2024, 3, 5, hour, 30) for hour in range(20)], "score")
@example([0.1 + 0.2, 0.1 + 0.2, float("inf")], "score")
@example([1.7e308, -1.7e308, 0.1 + 0.2], "score")
def test_each_bar_counts_what_its_condition_finds(values, name):
    with tempfile.TemporaryDirectory() as folder:
        snapshot = snapshot_with(Path(folder), name, values)
        found = estimated_distribution(snapshot, name)
        bars = [found.missing, *found.bars]
        assert [len(snapshot.columns.where(bar.condition)) for bar in bars] == [
            b.samples for b in bars
        ]
        assert exact_distribution(snapshot, found, lambda: None) == found
        if found.is_histogram or len(set(values)) <= 8:
            assert sum(bar.samples for bar in bars) == len(values)


def test_estimates_become_exact_and_take_in_what_was_not_drawn(folder, monkeypatch):
    monkeypatch.setattr(distributions, "_SAMPLED", 50)
    snapshot = snapshot_with(folder, "n", [*range(499), 10**9])
    rough = estimated_distribution(snapshot, "n")
    exact = exact_distribution(snapshot, rough, lambda: None)
    assert (rough.is_exact, exact.is_exact) == (False, True)
    assert (exact.bars[2].condition, exact.bars[2].samples) == ("n >= 100 AND n < 150", 50)
    assert sum(bar.samples for bar in exact.bars) == 500


def test_a_search_that_is_stopped_has_its_first_matches(folder):
    endless = (
        "(WITH RECURSIVE n(i) AS (SELECT number UNION ALL SELECT i FROM n) SELECT max(i) FROM n)"
    )
    search = Search(snapshot_with(folder, "n", range(500)), f"number < 100 OR {endless}")
    with pytest.raises(QueryError, match="stopped, because that is enough"):
        search.run(lambda: "that is enough" if search.found else None)
    assert search.first.tolist() == list(range(64))


def test_a_search_makes_no_huge_value(folder):
    search = Search(snapshot_with(folder, "n", [1]), "length(randomblob(900000000))")
    with pytest.raises(QueryError, match="too big"):
        search.run(lambda: None)
