"""What the cells of a table are read as, and which comparisons of them are refused."""

import json

import numpy as np
import pandas as pd
import pytest

from tdfs import IndexedShardDataset, QueryError, build_index
from tests.support.shards import numbered_tar

pytestmark = pytest.mark.filterwarnings("error::tdfs.TdfsWarning")

KEYS = ["000000", "000001", "000002"]


@pytest.fixture
def attach(folder, tmp_path):
    numbered_tar(folder / "a.tar", range(3))
    index = build_index(folder)  # a refresh would refuse a table whose values have changed
    return lambda name: IndexedShardDataset(index.attach(tmp_path / name))


def write(path, cells, keys=KEYS, name="x"):
    rows = list(zip(keys, cells, strict=True))
    if path.suffix == ".jsonl":
        lines = [json.dumps({"key": key, name: cell}) for key, cell in rows]
    else:
        lines = map(("\t" if path.suffix == ".tsv" else ";").join, [("key", name), *rows])
    path.write_text("\n".join(lines) + "\n")
    return path.name


def kept(dataset, condition):
    return dataset.where(condition).column("number").tolist()


@pytest.mark.parametrize(
    "mark", ["#N/A", "NA", " N/A ", "null", "None", "#DIV/0!", "#NAME?", "<NA>", "NaN", r"\N"]
)
def test_a_mark_is_null_among_numbers_and_text_among_words(mark, attach, tmp_path):
    dataset = attach(write(tmp_path / "t.csv", ["0.1", "0.9", mark]))
    assert (kept(dataset, "x > 0.5"), kept(dataset, "x IS NULL")) == ([1], [2])
    words = ["red", "true", mark]
    assert attach(write(tmp_path / "t.csv", words)).column("x").tolist() == words


@pytest.mark.parametrize(
    "cells", [["TRUE", "FALSE", "NA"], ["True", "false", ""], ["1", "False", ""]]
)
def test_truth_values_are_numbers(cells, attach, tmp_path):
    dataset = attach(write(tmp_path / "t.csv", cells))
    assert (kept(dataset, "x"), kept(dataset, "NOT x"), kept(dataset, "x = FALSE")) == (
        [0],
        [1],
        [1],
    )


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("t.csv", ["5%", "50%", "#N/A"]),
        ("t.csv", ["0,1", "0,9", "soon"]),
        ("t.csv", ["1 200", "45 000", "3"]),
        ("t.csv", ["$1", "$2", "3"]),
        ("t.csv", ["TRUE", "FALSE", "maybe"]),
        ("t.csv", ["NA", "NA", "NA"]),
        ("t.jsonl", ["0.1", "0.9", "0.2"]),
        ("t.jsonl", [0.1, 0.9, "n/a"]),
        ("t.jsonl", ["0.1", "n/a", "n/a"]),
        ("t.jsonl", ["0,1", "0,9", None]),
        ("t.jsonl", ["true", "false", None]),
    ],
)
def test_text_that_may_be_meant_as_numbers_is_not_compared_with_them(name, cells, attach, tmp_path):
    dataset = attach(write(tmp_path / name, cells))
    assert dataset.column("x").tolist() == cells
    with pytest.raises(QueryError, match=f"the column x holds text, such as .* in .*{name}"):
        dataset.where("x > 0.5")


def test_each_way_to_compare_text_with_numbers(attach, tmp_path):
    write(tmp_path / "x.csv", ["0.1", "0.9", "error"])
    write(tmp_path / "n.csv", ["1", "2", "3"], name="n")
    write(tmp_path / "m.jsonl", [0.1, 0.9, "error"], name="m")
    dataset = [attach(name) for name in ("x.csv", "n.csv", "m.jsonl")][-1]
    refused = (
        'x; NOT x; n > 0 AND x; x = TRUE; .5 < "X"; (x) >= -1; samples.x > 0; x > n; x * 2 > 1; '
        "x BETWEEN 0 AND 1; x NOT IN (1, 2); abs(x) > 0; coalesce(x, 0) > 0.5; max(x, 0) = x; "
        "x > (SELECT avg(n) FROM samples); CASE WHEN n > 1 THEN x END > 0; n > '1'; key = 1; "
        "n IN (SELECT x FROM samples); n BETWEEN 1 AND '2'; m > 0.5; m > 'a'; lower(x) < n"
    )
    for condition in refused.split("; "):
        with pytest.raises(QueryError, match=r"the column .* holds"):
            dataset.where(condition)
    for condition, value in [("x > ?", 0.5), ("n > ?", "1")]:
        with pytest.raises(QueryError, match=r"the column .* holds"):
            dataset.where(condition, value)
    with pytest.raises(QueryError, match="the column word holds text"):
        dataset.with_columns(word=np.array(list("abc"))).where("word > 0")
    for condition in [
        "CAST(x AS REAL) > 0.5",
        "typeof(m) <> 'text' AND m > 0.5",
        "x LIKE '%9'",
        "x || n = '0.92'",
        "length(x) = 3 AND n BETWEEN 2 AND 3 AND x <> 'error'",
        "(x = '0.9') = 1",
        "x IN ('0.9')",
        "m IS NOT NULL AND n = 2",
        "CASE x WHEN '0.9' THEN 1 ELSE 0 END",
        "iif(x = '0.9', n, 0)",
        "n = (SELECT n FROM samples WHERE x = '0.9')",
        "(x) = '0.9'",
        "x = '0.9' = 1",
    ]:
        assert kept(dataset, condition) == [1], condition


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize("other", [None, 0.5])
def test_no_integer_is_rounded(other, name, attach, tmp_path):
    cells = [2**60 + 1, -(2**60) - 1, other]
    written = cells if name == "t.jsonl" else [str(cell or "") for cell in cells]
    dataset = attach(write(tmp_path / name, written))
    assert dataset.column("x").tolist() == cells
    assert dataset.with_columns("x")[0]["x"] == cells[0]
    assert (kept(dataset, f"x = {cells[0]}"), kept(dataset, f"x = {2**60}")) == ([0], [])


@pytest.mark.parametrize("name", ["true", "False"])
def test_a_name_that_sql_takes_for_a_constant(name, attach, folder, tmp_path):
    with pytest.raises(QueryError, match=f"'{name}' has a name that an SQL keyword.*prefix"):
        attach(write(tmp_path / "t.csv", ["0", "1", "0"], name=name))
    with pytest.raises(QueryError, match="is taken"):
        build_index(folder, columns={name: "cls"})


@pytest.mark.parametrize(
    ("cells", "values"),
    [(["TRUE", "0", "2"], [1, 0, 2]), (["TRUE", "red", "blue"], ["TRUE", "red", "blue"])],
)
def test_the_files_of_a_glob_agree(cells, values, attach, tmp_path):
    write(tmp_path / "a.csv", cells[:1], KEYS[:1])
    write(tmp_path / "b.csv", cells[1:], KEYS[1:])
    assert attach("*.csv").column("x").tolist() == values


def test_two_spellings_of_a_column_name_both_files(attach, tmp_path):
    write(tmp_path / "a.csv", ["1"], KEYS[:1], "score")
    write(tmp_path / "b.csv", ["2"], KEYS[1:2], "Score")
    with pytest.raises(
        QueryError, match=r"b\.csv: its column 'Score' is called 'score' in .*a\.csv"
    ):
        attach("*.csv")


def test_stray_quotes_in_a_tsv_join_no_rows(attach, tmp_path):
    cells = ['"big sale', "plain", 'screen 12"']
    assert attach(write(tmp_path / "t.tsv", cells)).column("x").tolist() == cells
    cells = ["two\nlines", "a\ttab\nand a line", 'screen 12"']
    pd.DataFrame({"key": KEYS, "x": cells}).to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    assert attach("t.tsv").column("x").tolist() == cells


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_the_key_column_may_have_capitals(name, attach, tmp_path):
    frame = pd.DataFrame({"KEY": KEYS, "x": [4, 5, 6]})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    assert attach(name).column("x").tolist() == [4, 5, 6]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize("cells", [[2**53 + 1, 2**64 - 1, 0], ["2024-01-02", "2024-03-04", "x"]])
def test_large_integers_and_dates_stay_as_written(cells, name, attach, tmp_path):
    written = cells if name == "t.jsonl" else list(map(str, cells))
    assert attach(write(tmp_path / name, written)).column("x").tolist() == cells


def test_quoted_cells_of_megabytes(attach, tmp_path):
    cells = [f'{key}, "a line"\n' * 40_000 for key in KEYS]
    pd.DataFrame({"key": KEYS, "x": cells}).to_csv(tmp_path / "t.csv", index=False)
    assert attach("t.csv").column("x").tolist() == cells
