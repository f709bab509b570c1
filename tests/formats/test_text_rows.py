"""JSON Lines, CSV and TSV as shards. pyarrow says what the same rows would be in Parquet."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zstandard

from tdfs import (
    DecodeError,
    IndexedShardDataset,
    SourceError,
    StaleShardError,
    TdfsError,
    TdfsWarning,
    build_index,
)
from tests.support.shards import numbered_tar
from tests.support.tools import tdfs

TEXTS = ["plain", 'a "quoted", word', "two\nlines\r\nmore", "naïve \u2028 日本", " padded ", "007"]
ROWS = [{"id": n, "text": text, "score": n / 4} for n, text in enumerate(TEXTS)]


def described(value):
    if isinstance(value, dict):
        return {str(key): described(item) for key, item in value.items()}
    return (str(value.dtype), value.tolist()) if torch.is_tensor(value) else value


def samples(source, **options):
    return list(map(described, IndexedShardDataset(source, as_dict=True, **options)))


@pytest.fixture
def as_parquet(tmp_path):
    def read(rows):
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), tmp_path / "same.parquet")
        return samples(tmp_path / "same.parquet")

    return read


def lines_of(rows, suffix):
    if "json" in suffix:
        return [json.dumps(row, ensure_ascii=False) for row in rows]
    lines = []
    for cells in [list(rows[0]), *(row.values() for row in rows)]:
        csv.writer(line := io.StringIO(), delimiter="\t" if "tsv" in suffix else ",").writerow(
            cells
        )
        lines.append(line.getvalue().removesuffix("\r\n"))
    return lines


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines_of(rows, path.name)).encode())
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "NDJSON", "csv", "tsv"])
@pytest.mark.parametrize(
    ("start", "between", "end"),
    [("", "\n", "\n"), ("\ufeff", "\r\n", ""), ("\n", "\n \n\n", "\n\n"), ("", "\r", "\r")],
)
def test_the_form_of_the_lines_makes_no_difference(suffix, start, between, end, folder, as_parquet):
    text = start + between.join(lines_of(ROWS, suffix.lower())) + end
    (folder / f"a.{suffix}").write_bytes(text.encode())
    assert samples(folder) == as_parquet(ROWS)
    assert [path.name for path in folder.iterdir()] == [f"a.{suffix}"]


@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "a.json.gz", "a.jsonl.zst", "a.csv.gz", "a.tsv.zst"]
)
def test_compressed_files_of_many_blocks(name, folder):
    rows = [{"id": n, "text": TEXTS[n % 6] * 40} for n in range(6000)]
    data = write(folder / name, rows).read_bytes()
    (folder / name).write_bytes((gzip if name.endswith("gz") else zstandard).compress(data))
    assert IndexedShardDataset(folder)[::-1]["text"] == [row["text"] for row in rows[::-1]]


def test_values_are_those_of_parquet_however_the_rows_are_divided(folder, as_parquet):
    rows = [
        {"n": 1, "x": 1, "ids": [], "meta": {"a": {"b": True}}, "tags": ["a"], "boxes": []},
        {"n": None, "x": 2, "ids": [], "meta": None, "tags": [], "boxes": [[1.5, 2], [3, 4]]},
        {"n": -(2**62), "x": 0.5, "ids": [3, 4], "meta": {"c": "late"}, "boxes": [[1], [2, 3]]},
        {"n": 4, "x": float("inf"), "ids": [5, None], "late": "here"},
    ]
    write(folder / "whole" / "a.jsonl", rows)
    for number, row in enumerate(rows):
        write(folder / "parts" / f"{number}.jsonl", [row])
    assert samples(folder / "whole") == samples(folder / "parts") == as_parquet(rows)
    assert IndexedShardDataset(folder / "parts")[[3, 0]]["late"] == ["here", None]
    assert len(IndexedShardDataset(folder / "parts").where("x > 0.7")) == 3


def test_values_of_no_one_type_stay_as_written(folder):
    rows = [{"a": 1, "b": {"x": 1}, "big": 2**70, "f": 2**60 + 1}, {"a": "1", "b": 2, "f": 0.5}]
    for number, row in enumerate(rows):
        write(folder / f"{number}.jsonl", [row])
    assert samples(folder) == [rows[0], rows[1] | {"f": ("torch.float64", 0.5)}]


def test_the_cells_of_all_files_decide_a_columns_type(folder):
    (folder / "0.csv").write_text(f",zip,n,ok,id\n0,123,1,True,{2**64}\n1,456,,False,1\n")
    (folder / "1.csv").write_text(",zip,n,ok,id\n0,007,2.5,,2\n")
    batch = IndexedShardDataset(folder, as_dict=True)[:]
    assert sorted(batch) == ["id", "n", "ok", "zip"]
    assert (batch["zip"], batch["n"]) == (["123", "456", "007"], [1.0, None, 2.5])
    assert (batch["ok"], batch["id"]) == ([True, False, None], [2**64, 1, 2])


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.jsonl", '{"n": 0}\n\n{"n": \n{"n": 2}\n', 3),
        ("a.jsonl", '{"n": 0}\r\n[1]\r\n{"n": 2}', 2),
        ("a.csv", 'n,t\n0,"a\nb"\n\n1,too,many\n2,c\n', 5),
    ],
)
def test_a_bad_line_costs_only_itself(name, text, line, folder):
    (folder / name).write_bytes(text.encode())
    dataset = IndexedShardDataset(folder)
    with pytest.raises(DecodeError, match=f"{name}: line {line}: "):
        dataset[:]
    with pytest.warns(TdfsWarning, match=f"line {line}"):
        assert dataset.on_error("skip")[:]["n"].tolist() == [0, 2]
    with pytest.warns(TdfsWarning, match=f"line {line}"):
        assert dataset.where("n >= 0")[:]["n"].tolist() == [0, 2]
    assert f"line {line}" in tdfs("verify", folder, "--decode", status=1).out


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.json.gz", gzip.compress(json.dumps(ROWS, indent=1).encode()), "not a JSON object"),
        ("a.jsonl", '{"a": 1}\n'.encode("utf-16"), "not UTF-8"),
        ("a.csv", "t\nnaïve\n".encode("latin-1"), "not UTF-8"),
        ("a.csv", b'n,t\n0,"open\n1,b\n', "line 2: .*quote"),
        ("a.csv", b"Scores,\nn,t\n1,a\n", "may be a title"),
        ("a.csv", b"3,a title\n4,another\n", "no header"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, data, cause, folder):
    (folder / name).write_bytes(data)
    with pytest.raises(TdfsError, match=f"{name}: .*{cause}"):
        build_index(folder)


def test_a_file_with_no_header_is_given_names(folder):
    (folder / "a.csv").write_text("3|a, title\n4|another\n")
    index = build_index(folder, format_options={"names": ["label", "text"]})
    assert IndexedShardDataset(index)[:]["text"] == ["a, title", "another"]


def test_text_is_a_shard_only_where_nothing_else_is(folder):
    write(folder / "a.jsonl", ROWS * 100)
    write(folder / "stats.csv", ROWS)
    write(folder / "metadata.jsonl", ROWS)
    write(folder / "b.json", ROWS[:2])
    torch.save(torch.zeros(100_000), folder / "pytorch_model.bin")
    assert len(IndexedShardDataset(folder)) == 600
    numbered_tar(folder / "a.tar", range(3))
    with pytest.raises(SourceError, match=r"until now.*--format"):
        build_index(folder)
    assert len(build_index(folder, output=folder / "tar.sqlite")) == 3
    assert len(build_index(folder, format="jsonl")) == 602


def test_a_file_whose_lines_have_moved_is_never_misread(folder, tmp_path):
    rows = [{"n": n, "text": "x" * 20} for n in range(10_000, 30_000)]
    index = build_index(write(folder / "a.csv", rows), output=tmp_path / "i.sqlite")
    rows[2000]["text"], rows[2500]["text"] = "x" * 19, "x" * 21
    write(tmp_path / "new.csv", rows).rename(folder / "a.csv")
    with pytest.raises(StaleShardError):
        IndexedShardDataset(index.path)[2200]
