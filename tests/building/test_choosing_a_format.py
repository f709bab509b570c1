"""`format=` and `format_options=`, and the priority of formats without them."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdfs import Index, TdfsError, build_index
from tests.support.shards import numbered_tar, rollout, write_zip
from tests.support.tools import python, tdfs


@pytest.fixture
def mixed(folder):
    numbered_tar(folder / "a.tar", [0])
    numbered_tar(folder / "no-ending", [1])
    write_zip(folder / "b.zip", {"x.txt": b"x"})
    pq.write_table(pa.table({"n": [1, 2]}), folder / "c.parquet")
    rollout(3).memmap(folder / "d")
    return folder


def shards(index):
    return [row["name"] for row in index.sql("SELECT name FROM shards")]


def test_a_format_stays_with_the_index_until_it_is_removed(mixed):
    everything = ["a.tar", "b.zip", "d", "no-ending"]
    assert shards(Index(mixed)) == everything
    kept = {"tar": ["a.tar", "no-ending"], "parquet": ["c.parquet"], "tensordict": ["d"]}
    for name, expected in kept.items():
        assert shards(build_index(mixed, format=name)) == shards(Index(mixed)) == expected
        assert shards(build_index(mixed / "*", format=name)) == expected
    assert shards(build_index(mixed, format="")) == everything


def test_a_format_picks_among_the_shards_of_an_index(mixed, tmp_path):
    some = build_index(Index(mixed).path, format="zip", output=tmp_path / "zips.sqlite")
    assert some.read(slice(None)) == [{"txt": b"x"}]


def test_a_format_decides_how_a_file_is_read_only_while_it_is_chosen(folder):
    rollout(3).save(folder / "a.tdz")
    assert build_index(folder / "a.tdz", format="zip").locate(0).key != "a.tdz/0"
    assert build_index(folder / "a.tdz", format="").locate(0).key == "a.tdz/0"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("", {"format": "tarr"}, "'tarr' is not installed; there are arrow, "),
        ("", {"format": "arrow"}, r"no shards found \(looked for Arrow\).*other formats"),
        ("b.zip", {"format": "tar"}, r"b\.zip: at offset 0: not a tar shard"),
        ("", {"format": "tar", "format_options": {"x": 1}}, "'x'; the tar format takes none"),
    ],
)
def test_a_choice_that_cannot_be_met(mixed, name, options, message):
    with pytest.raises(TdfsError, match=message):
        build_index(mixed / name, **options)


def test_a_zip_does_not_displace_tables_in_silence(folder):
    pq.write_table(pa.table({"n": [1, 2]}), folder / "a.parquet")
    Index(folder)
    write_zip(folder / "b.zip", {"x.txt": random.randbytes(10_000)})
    with pytest.raises(TdfsError, match=r"the dataset until now.*--format"):
        Index(folder)
    assert len(build_index(folder, format="parquet")) == 2


@pytest.mark.slow
def test_options_reach_the_format_and_a_change_scans_again(folder):
    (folder / "a.count").write_text("x")
    code = """
        import sys
        from tdfs import Index, build_index
        from tdfs.cli import app
        from tdfs.plugins import Format, Scan, register_format

        class Count(Format):
            name, suffixes, options = "count", (".count",), ("rows", "word")

            def scan(self, stream, options):
                print(options.format_options)
                return Scan(samples=len(options.format_options["rows"]))

            def open(self, stream, scan): ...

        register_format(Count)
        folder = sys.argv[1]
        app(["index", folder, "-O", "rows=[1, 2]", "-O", "word=a=b"], standalone_mode=False)
        print(len(Index(folder)))
        print(len(build_index(folder, format_options={"rows": (1, 2), "word": "a=b"})))
        print(len(build_index(folder, format_options={"rows": "abc"})))
    """
    assert python(code, folder).splitlines() == [
        "{'rows': [1, 2], 'word': 'a=b'}",
        str(folder / "tdfs.sqlite"),
        "2",
        "2",
        "{'rows': 'abc'}",
        "3",
    ]
    assert "KEY=VALUE" in tdfs("index", folder, "-O", "rows", status=2).err
