"""An attached value stays with its sample, or the change is refused."""

import gzip
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tdfs import Index, IndexedShardDataset, IndexFileError, QueryError, SourceError, build_index
from tests.support.shards import numbered_tar, overwrite, write_tar
from tests.support.tools import tdfs

pytestmark = pytest.mark.filterwarnings("ignore::tdfs.TdfsWarning")

REFUSED = "(?s){}.*attach.*--drop"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(source, name="score"):
    return [row[name] for row in Index(source).sql(f"SELECT {name} FROM samples ORDER BY number")]


def scores(numbers, plus=0):
    return pa.table({"key": [f"{n:06}" for n in numbers], "score": [n + plus for n in numbers]})


def rows(path, numbers):
    """A shard whose samples have no keys."""
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"x": list(numbers)}), path)


def twins(folder, table=None):
    """Attaches each sample's `x` as its score."""
    index = build_index(folder, output=folder / "tdfs.sqlite", columns={"x": "x"})
    values = pa.table({"key": column(index, "key"), "score": column(index, "x")})
    if table:
        pq.write_table(values, table)
    return index.attach(table or values)


def refresh(folder, **options):
    return build_index(folder, output=folder / "tdfs.sqlite", **options)


@pytest.mark.parametrize("table", [None, "t.parquet"])
def test_rows_keep_their_values_when_shards_are_renamed(table, folder):
    a, b, c = (folder / f"{name}.parquet" for name in "abc")
    rows(a, [0, 1])
    rows(b, [2, 3])
    twins(folder, table)
    a.rename(c)
    b.rename(a)
    rows(b, [8, 9])
    assert column(refresh(folder)) == [2, 3, None, None, 0, 1]
    if not table:
        index = refresh(folder).attach(pa.table({"key": ["b.parquet/0"], "score": [8]}))
        assert column(index) == [2, 3, 8, None, 0, 1]
        a.rename(folder / "d.parquet")
        assert column(refresh(folder)) == [8, None, 0, 1, 2, 3]


@pytest.mark.parametrize("is_deleted_first", [False, True])
def test_a_shards_replacement_gets_no_values(is_deleted_first, folder):
    rows(folder / "a.parquet", [0, 1])
    rows(folder / "b.parquet", [2, 3])
    twins(folder, "t.parquet")
    if is_deleted_first:
        (folder / "a.parquet").unlink()
        assert column(refresh(folder)) == [2, 3]
    rows(folder / "a.parquet", [1, 0])
    with pytest.raises(SourceError, match=REFUSED.format(r"a\.parquet has been rewritten")):
        refresh(folder)
    pq.write_table(pa.table({"key": ["a.parquet/0"], "score": [1]}), "t.parquet")
    tdfs("attach", folder, "t.parquet")
    assert column(folder) == [1, None, None, None]


def test_keys_that_change_or_repeat(folder):
    write_tar(folder / "a.tar", {"000000.a.txt": b""})
    build_index(folder).attach(scores([0]))
    with pytest.raises(SourceError, match=REFUSED.format("would lose their values")):
        build_index(folder, split="last")
    numbered_tar(folder / "b.tar", [0])
    with pytest.raises(SourceError, match=REFUSED.format("a new sample has the key '000000'")):
        Index(folder)
    (folder / "a.tar").unlink()
    assert column(folder) == [0]


@pytest.mark.parametrize(
    "text",
    ["key,score\n000000,5\n000001,1\n", "key,score\n000000,\n000001,1\n", "key,x\n000000,0\n"],
)
def test_a_refresh_only_adds_values(text, folder, tmp_path):
    numbered_tar(folder / "a.tar", range(2))
    (table := tmp_path / "t.csv").write_text("key,score\n000000,0\n000001,\nother,1\n")
    build_index(folder).attach(table)
    table.write_text("key,new,score\n000001,1,1.5\n000000,1,0\n")
    assert column(build_index(folder)) == [0, 1.5]
    table.write_text(text)
    for open_it in (build_index, Index):
        with pytest.raises(SourceError, match=REFUSED.format(r"t\.csv: it now has other values")):
            open_it(folder)
    assert column(folder / "tdfs.sqlite") == [0, 1.5]
    assert "found no partner" in tdfs("attach", folder, table).err
    assert "new" not in IndexedShardDataset(folder).columns


def test_a_table_in_memory_updates_the_rows_that_it_names(folder):
    numbered_tar(folder / "a.tar", range(3))
    build_index(folder).attach(scores([0, 1, 3]))
    build_index(folder).attach(scores([1, 2], plus=10))
    numbered_tar(folder / "b.tar", [3])
    assert column(folder) == [0, 11, 12, 3]


def test_a_merge_keeps_what_each_index_and_its_output_have(tmp_path):
    for name, numbers in {"a": [0, 1], "b": [2, 3]}.items():
        rows(tmp_path / name / "0.parquet", numbers)
        twins(tmp_path / name, "t.parquet")
    merge = "merge", "a/tdfs.sqlite", "b/tdfs.sqlite", "-o", "all.sqlite"
    tdfs(*merge)
    assert column("all.sqlite") == [0, 1, 2, 3]
    Index("all.sqlite").attach(pa.table({"key": ["b/0.parquet/1"], "score": [30]}))
    pq.write_table(pa.table({"key": ["0.parquet/0"], "score": [7]}), "t.parquet")
    Index("a/tdfs.sqlite").attach("t.parquet")
    tdfs(*merge)
    assert column("all.sqlite") == [7, None, 2, 30]


def test_a_repair_keeps_sound_values_and_refuses_damaged_ones(folder):
    numbered_tar(folder / "a.tar", range(3))
    words = ["first word", "second word", "third" * 50]
    path = build_index(folder).attach(scores(range(3)).set_column(1, "score", [words])).path
    with closing(sqlite3.connect(path)) as db:
        ((page,),) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'shard_files'")
        ((size,),) = db.execute("PRAGMA page_size")
    overwrite(path, (page - 1) * size, bytes(size))
    assert column(build_index(folder)) == words
    assert (folder / ".tdfs/tdfs.sqlite.damaged").exists()
    overwrite(path, path.read_bytes().index(b"second word"), b"S")
    numbered_tar(folder / "b.tar", [3])
    with pytest.raises(IndexFileError, match="only copy of the columns score"):
        build_index(folder)


@pytest.mark.parametrize("suffix", ["tar", "tdz", "mds"])
def test_pack_carries_the_values(suffix, folder):
    numbered_tar(folder / "a.tar", range(9))
    ids = pa.array([2**64 - 1 - n for n in range(9)], pa.uint64())
    build_index(folder).attach(scores(range(9))).attach(scores(range(9)).set_column(1, "id", ids))
    for seed in "12":
        options = "--where", "score > 1", "--max-samples", "3", "--shuffle", seed, "--overwrite"
        tdfs("pack", folder, f"out/%d.{suffix}", "--field", "cls", *options)
        packed = IndexedShardDataset("out")
        numbers = [int(packed[n]["cls"]) for n in range(7)]
        assert packed.column("score").tolist() == numbers != sorted(numbers)
        assert packed.column("id").tolist() == [2**64 - 1 - n for n in numbers]


def test_compressing_a_packed_shard_drops_no_values(folder, tmp_path):
    numbered_tar(folder / "a.tar", range(3))
    build_index(folder).attach(scores(range(3)))
    tdfs("pack", folder, "out/a.tar")
    (tmp_path / "out/a.tar.gz").write_bytes(gzip.compress((tmp_path / "out/a.tar").read_bytes()))
    (tmp_path / "out/a.tar").unlink()
    with pytest.raises(SourceError, match=REFUSED.format("has become")):
        build_index("out")


def test_a_malformed_field_costs_only_its_own_value(folder):
    write_tar(folder / "a.tar", {"a.json": b'{"s": 1}', "b.json": b'{"s": ', "c.json": b'{"s": 3}'})
    with pytest.warns(Warning, match="score is NULL for 1 sample .* a.tar, row 1"):
        assert column(build_index(folder, columns={"score": "json.s"})) == [1, None, 3]


def test_bare_file_names_find_their_folder(folder, tmp_path):
    write_tar(folder / "a.tar", {"corpus/clips/a.wav": b"", "corpus/clips/b.1.wav": b""})
    (tmp_path / "t.tsv").write_text("path\tscore\nb.1.wav\t2\na.wav\t1\nc.wav\t3\n")
    assert column(build_index(folder).attach("t.tsv", on="path")) == [1, 2]
    write_tar(folder / "b.tar", {"other/a.wav": b"", "corpus/clips/c.wav": b""})
    assert column(folder) == [1, 2, None, 3]
    with pytest.raises(QueryError, match="several folders, such as corpus/clips/ and other/"):
        Index(folder).attach({"key": ["a"], "more": [1]})
    (tmp_path / "t.tsv").write_text("path\tscore\na.wav\t7\n")
    with pytest.raises(SourceError, match=r"t\.tsv --on path` takes it"):
        Index(folder)
    tdfs("attach", folder, "t.tsv", "--on", "path")
    assert column(folder) == [7, None, None, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_of_losses_is_attached(dtype, folder):
    numbered_tar(folder / "a.tar", range(2))
    losses = torch.tensor([0.5, 2], dtype=dtype, requires_grad=True)
    index = build_index(folder).attach({"key": ["000001", "000000"], "score": losses})
    assert column(index) == [2, 0.5]


def test_a_folder_of_tables_takes_its_values_along(tmp_path):
    rows(tmp_path / "old" / "a.parquet", [1, 2])
    Index("old").attach({"key": ["a.parquet/1"], "score": [7]})
    (tmp_path / "old").rename(tmp_path / "new")
    assert column("new") == [None, 7]
