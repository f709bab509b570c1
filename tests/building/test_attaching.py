"""Tables and columns that are added to an index. pandas and pyarrow write the tables."""

import datetime
import gzip
import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pytest

from tdfs import (
    Index,
    IndexedShardDataset,
    QueryError,
    SourceError,
    TdfsError,
    TdfsWarning,
    build_index,
)
from tests.support.servers import FileServer
from tests.support.shards import copy_case, numbered_tar, overwrite, rollout, write_tar
from tests.support.tools import FIXTURES, bytes_read, tdfs

pytestmark = pytest.mark.filterwarnings("error::tdfs.TdfsWarning")

WRITERS = {
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.csv": lambda frame, path: frame.to_csv(path),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def frame(numbers):
    """In another order than the samples'."""
    rows = [
        {"key": f"{n:06}", "score": n / 8, "text": f'é "{n}", a\nb', "twice": 2 * n, "id": f"0{n}"}
        for n in reversed(numbers)
    ]
    return pd.DataFrame(rows)


def column(index, name):
    return IndexedShardDataset(index).column(name).tolist()


def assert_has(index, table, prefix=""):
    for name in table.columns.drop("key"):
        assert column(index, prefix + name) == table.sort_values("key")[name].tolist()


@pytest.fixture
def index(samples, folder):
    return build_index(folder)


@pytest.fixture
def csv(tmp_path):
    frame(range(30)).to_csv(tmp_path / "t.csv", index=False)
    return tmp_path / "t.csv"


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_and_no_shard_is_read(name, index, folder, tmp_path):
    WRITERS[name](frame(range(30)), tmp_path / name)
    for shard in folder.glob("*.tar"):
        shard.unlink()
    attached = index.attach(tmp_path / name)
    assert_has(attached, frame(range(30)))
    assert IndexedShardDataset(attached).where("score > 3.4").column("number").tolist() == [28, 29]
    with closing(sqlite3.connect(attached.path)) as database:
        assert database.execute("SELECT twice FROM samples WHERE number = 4").fetchall() == [(8,)]
    with pytest.raises(QueryError, match="no such column"):
        column(index, "score")  # which is still the build that it was


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, lambda f: f.set_index("key")])
def test_a_table_in_memory_is_stored(convert, index, folder):
    with pytest.warns(TdfsWarning, match="4 columns for 30 samples; 5 rows and 0 samples found no"):
        index.attach(convert(frame(range(35))), prefix="m_")
    numbered_tar(folder / "s-3.tar", range(30, 35))
    assert_has(build_index(folder), frame(range(35)), "m_")


def test_values_that_sqlite_has_no_type_for(index):
    values = {
        "day": (datetime.date(2020, 1, 2), "2020-01-02"),
        "box": ([1, 2], [1, 2]),
        "tags": (["a"], '["a"]'),
        "exif": ({"a": "é"}, '{"a": "é"}'),
        "flag": (True, 1),
        "raw": (b"\xff", b"\xff"),
        "hash": (pa.scalar(2**64 - 1, pa.uint64()), 2**64 - 1),
        'a"; DROP TABLE records; --': ("'); --", "'); --"),
    }
    table = {"key": [f"{n:06}" for n in range(30)]} | {n: [v] * 30 for n, (v, _) in values.items()}
    attached = index.attach(pa.table(table))
    assert {n: column(attached, n)[7] for n in values} == {n: v for n, (_, v) in values.items()}


def test_rows_match_by_a_members_path(folder, tmp_path):
    write_tar(
        folder / "a.tar", {"./d/a.wav": b"", "./d/a.txt": b"", "./d/b.FLAC": b"", "c.wav": b""}
    )
    rows = [{"file": "./d/b.FLAC", "s": 2}, {"file": "d/a.wav", "s": 1}, {"file": "c", "late": 3}]
    (tmp_path / "m.jsonl.gz").write_bytes(
        gzip.compress("\n\n".join(map(json.dumps, rows)).encode())
    )
    attached = build_index(folder).attach(tmp_path / "m.jsonl.gz", on="file")
    assert (column(attached, "s")[:2], column(attached, "late")[2]) == ([1, 2], 3)
    with pytest.raises(QueryError, match=r"'d/a\.txt' and 'd/a\.wav' both belong to one sample"):
        attached.attach(pa.table({"key": ["d/a.wav", "d/a.txt"], "x": [1, 2]}))


def test_rows_of_tensordict_and_mds_shards_match_by_shard_and_row(folder):
    rollout(3).save(folder / "r.tdz")
    rows = len(copy_case("gz", folder)[1])
    keys = [f"gz/shard.00000.mds.gz/{n}" for n in range(rows)] + [f"r.tdz/{n}" for n in range(3)]
    attached = build_index(folder).attach(pa.table({"key": keys[::-1], "x": keys[::-1]}))
    assert column(attached, "x") == keys


CLEAN = "key,score,text\n000000,0.5,a b\n000001,2,\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ", ").replace("a b", '"a b"'),
        CLEAN.replace("\n", ",,\n"),
        "\n,,\n" + CLEAN.replace("\n", "\n\n , ,\n"),
        CLEAN.replace("key,score,text", ' key , "score",text '),
        CLEAN.rstrip(),
        "\ufeffsep=;\r\n" + CLEAN.replace(",", ";"),
        "sep=:\n" + CLEAN.replace(",", ":"),
        CLEAN.replace("key", "KEY"),
    ],
)
def test_spreadsheets_as_people_save_them(text, folder, tmp_path):
    numbered_tar(folder / "a.tar", range(2))
    (tmp_path / "t.csv").write_bytes(text.encode())
    attached = build_index(folder).attach(tmp_path / "t.csv")
    assert (column(attached, "score"), column(attached, "text")) == ([0.5, 2], ["a b", None])


def test_a_tsv_that_quotes_nothing(folder, tmp_path):
    numbered_tar(folder / "a.tar", range(2))
    (tmp_path / "t.tsv").write_text('key\ttext\n000000\t"Hi," he said\n000001\t"open\n')
    assert column(build_index(folder).attach(tmp_path / "t.tsv"), "text") == [
        '"Hi," he said',
        '"open',
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN.replace("a b", "é").encode("cp1252"), "encoding is not UTF-8"),
        ("t.csv", CLEAN.encode("utf-16"), "encoding is not UTF-8"),
        ("t.csv", CLEAN.encode("utf-16-le"), "encoding is not UTF-8"),
        (
            "t.csv",
            b"key;score\n000000;0,5\n000001;2\n",
            "'0,5' in the column 'score'.*decimal comma",
        ),
        ("t.csv", b"key,score\n000000,0,5\n", "line 2: it has 3 cells.*decimal comma"),
        ("t.csv", b"key,a,b\n000000,1,2\n000001,1", "line 3: it has 2 cells"),
        (
            "t.csv",
            b'key,a\n000000,1\n\n000001,"open\n000002,3\n',
            "line 4: a cell that starts",
        ),
        ("t.csv", b'key,a\r\n000000,"Hi" he said\r\n', "line 2: a cell that starts with a quote"),
        ("t.csv", b"Scores, 2024\n\n" + CLEAN.encode(), "header is on line 3, under a title"),
        ("t.csv", b"name,score\n000000,1\n", "no column 'key'.*'name', 'score'.*--on"),
        ("t.csv", b"key,a,a\n000000,1,2\n", "two columns are called 'a'"),
        ("t.csv", b"key,a,A\n000000,1,2\n", "its column 'A' has a name that"),
        ("t.csv", b"key,Size\n000000,1\n", "'Size' has a name that every index has too.*prefix"),
        ("t.csv", b"key,a\n000000,1\nx,2\n000000,3\n", "'000000' is repeated.*row 1 and row 3"),
        ("t.csv", b"key,a\n1,1\n", "no row matches.*such as '1'.*such as '000000'"),
        ("t.csv", b"", "the file is empty"),
        ("t.jsonl", b"", "the file is empty"),
        ("t.jsonl", b"\n", "the file is empty"),
        ("t.parquet", b"", "the file is empty"),
        ("t.csv", b"key,a\n", "a header, but no rows"),
        ("t.csv", b"key,a\n,1\n", "'key' is empty in every row"),
        ("t.csv", b"key;a\n000000;0,1\n000001;#N/A\n", "'0,1'.*decimal comma"),
        ("t.csv", b"key;a\n000000;0,1\n000001;5%\n", "'0,1'.*decimal comma"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-9], "truncated"),
        ("t.xlsx", b"PK\3\4", "save the sheet as CSV"),
        ("t.jsonl", b'{"key": "000000"}\n{"key": ', "line 2: it is not a JSON object"),
        ("t.json", b'[{"key": "000000"}]', "line 1: it is not a JSON object"),
        ("t.parquet", b"PAR1 and no more", "cannot read it as Parquet"),
    ],
)
def test_a_bad_table_is_named_and_changes_nothing(name, content, message, index, folder, tmp_path):
    (tmp_path / name).write_bytes(content)
    before = index.path.read_bytes(), sorted(folder.rglob("*"))
    with pytest.raises(TdfsError, match=rf"{name}.*{message}"):
        index.attach(tmp_path / name)
    assert (index.path.read_bytes(), sorted(folder.rglob("*"))) == before


@pytest.mark.parametrize("name", ["none.csv", "*.none", "shards"])
def test_a_table_that_is_not_there(name, index, tmp_path):
    with pytest.raises(SourceError, match=r"no such table|matches no file|names no file"):
        index.attach(tmp_path / name)


@pytest.mark.parametrize("in_memory", [False, True])
def test_attaching_again_writes_only_what_changed(in_memory, index, csv):
    table = frame(range(30))
    with ThreadPoolExecutor(4) as ranks:
        attached = list(ranks.map(index.attach, [table if in_memory else csv] * 4))
    written = attached[0].path.stat()
    assert len(list(index.path.parent.glob(".tdfs/*build*"))) == 2
    assert index.attach(table if in_memory else csv).path.stat() == written
    assert_has(index.attach(table if in_memory else csv), table)
    table["score"] += 1
    table.to_csv(csv, index=False)
    assert_has(index.attach(table if in_memory else csv), table)


def test_a_name_that_is_taken(index, csv, folder):
    attached = index.attach(csv, columns={"label": "cls"})
    for clash in (
        lambda: attached.attach(shutil.copy(csv, csv.with_name("other.csv"))),
        lambda: attached.attach(columns={"SCORE": "cls"}),
        lambda: build_index(folder, columns={"score": "cls"}),
    ):
        with pytest.raises(QueryError, match="'score' has a name that"):
            clash()
    assert column(attached.attach(csv.with_name("other.csv"), prefix="b_"), "b_twice")[3] == 6


def test_a_refresh_follows_the_files_of_a_glob(index, folder):
    for shard in range(3):
        frame(range(10 * shard, 10 * shard + 10)).to_parquet(folder / f"s-{shard}.parquet")
    index.attach(folder / "*.parquet")
    numbered_tar(folder / "s-3.tar", [30])
    frame([30]).to_parquet(folder / "s-3.parquet")
    (folder / "s-1.parquet").unlink()
    for is_new in (True, False):
        before = index.path.stat()
        with pytest.warns(TdfsWarning, match=r"s-1\.parquet: missing.*are kept"):
            assert_has(build_index(folder), frame(range(31)))
        assert (index.path.stat().st_ino != before.st_ino) == is_new
    frame(range(10, 20)).to_parquet(folder / "renamed.parquet")
    with pytest.warns(TdfsWarning, match=r"s-1\.parquet"):
        build_index(folder)
    assert_has(build_index(folder), frame(range(31)))


def test_tables_stay_through_other_changes(index, csv, folder, tmp_path):
    index.attach(csv)
    assert_has(build_index(folder, columns={"label": "cls"}), frame(range(30)))
    (folder / "s-0.tar").unlink()
    assert_has(build_index(folder), frame(range(10, 30)))
    overwrite(index.path, index.path.read_bytes().rindex(b"000025"), b"9")
    assert "damaged" in tdfs("index", folder).err
    assert_has(Index(folder), frame(range(10, 30)))
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name} [copy]"))
    csv.unlink()
    assert_has(build_index(moved / "shards"), frame(range(10, 30)))


def test_a_merge_keeps_each_table_to_its_own_shards(tmp_path):
    paths = []
    for name, score in {"a": 1, "b": 2}.items():
        numbered_tar(tmp_path / name / "s.tar", [0])
        (tmp_path / name / "t.csv").write_text(f"key,score,{name}\n000000,{score},x\n")
        paths.append(build_index(tmp_path / name).attach(tmp_path / name / "t.csv").path)
    tdfs("merge", *paths, "-o", tmp_path / "all.sqlite")
    merged = build_index(tmp_path / "all.sqlite", columns={"label": "cls"})
    assert (column(merged, "score"), column(merged, "b")) == ([1, 2], [None, "x"])


def test_a_table_behind_a_url(index, csv):
    with FileServer(csv.parent) as server:
        server.required_query = "secret=1"
        attached = index.attach(f"{server.url}/t.csv?secret=1")
    assert_has(attached, frame(range(30)))
    assert b"secret" not in attached.path.read_bytes()


def test_a_column_reads_only_its_field(folder):
    numbered_tar(folder / "a.tar", range(40), size=200_000)
    rollout(2, first=40).save(folder / "b.tdz")
    index = build_index(folder, columns={"step": "step"})
    index.attach(columns={"warm": "step"})
    before = bytes_read()
    attached = index.attach(columns={"label": "cls"})
    assert bytes_read() - before < 1_000_000
    assert (column(attached, "label")[:40], column(attached, "step")[40:]) == (
        [*range(40)],
        [40, 41],
    )
    with pytest.raises(QueryError, match="Did you mean 'cls'"):
        index.attach(columns={"a": "clss"})
    numbered_tar(folder / "c.tar", [50])
    assert column(build_index(folder), "label")[-1] == 50


def test_format_1_takes_tables_and_columns(tmp_path):
    index = Index(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy") / "index.sqlite")
    keys = column(index, "key")
    table = pa.table({"key": list(set(keys)), "again": list(set(keys))})
    attached = index.attach(table, columns={"class": "cls"})
    assert column(attached, "again") == keys
    assert column(attached, "class")[:9] == column(attached, "label")[:9] == list(range(9))


@pytest.mark.slow
def test_the_command(samples, folder, tmp_path):
    frame(range(5, 32)).rename(columns={"key": "name"}).to_csv(table := tmp_path / "t.csv")
    said = tdfs("attach", folder, table, "--on", "name", "--column", "label=cls").err
    assert "4 columns for 25 samples; 2 rows and 5 samples found no partner" in said
    assert "(unchanged)" in tdfs("attach", folder, table, "--on", "name").err
    assert (
        "Columns: score, twice, id\n" in tdfs("attach", folder, "--drop=label", "--drop=text").err
    )
    table.write_text("name,score\na,1\na,2\n")
    assert "is repeated" in tdfs("index", folder, status=1).err
    assert "Columns: none" in tdfs("attach", folder, "--drop", table).err
    assert "no column or table 'x'" in tdfs("attach", folder, "--drop", "x", status=1).err
    assert "Give a TABLE" in tdfs("attach", folder, status=2).err
