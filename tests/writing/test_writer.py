"""`ShardWriter` whatever the format: names, limits, overwriting and the index."""

import os
import random
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdfs import Index, IndexedShardDataset, ShardWriter, TdfsError, TdfsWarning
from tests.support.shards import numbered_tar
from tests.support.tools import run

each_suffix = pytest.mark.parametrize("suffix", [".tar", ".tar.zst", ".tdz"])


def write_numbers(pattern, numbers, **options):
    with ShardWriter(pattern, **options) as writer:
        for number in numbers:
            writer.write({"cls": number})
    return writer


def numbers_in(source):
    return IndexedShardDataset(source, split="all", fields=["cls"])[:]["cls"].tolist()


def names_in(folder):
    return sorted(set(os.listdir(folder)) - {".tdfs"})


@each_suffix
def test_shards_are_numbered_and_indexed_at_close(suffix, tmp_path):
    out = tmp_path / "new" / "out"
    with ShardWriter(out / f"train-%05d{suffix}", max_samples=4) as writer:
        for number in range(10):
            writer.write({"cls": number})
            assert len(list(out.glob("train-*"))) == (number + 1) // 4
    shards = [f"train-0000{n}{suffix}" for n in range(3)]
    assert names_in(out) == ["tdfs.sqlite", *shards]
    assert writer.paths == [out / name for name in shards]
    assert writer.index.path == out / "tdfs.sqlite"
    assert numbers_in(out / "tdfs.sqlite") == list(range(10))
    assert [writer.index.locate(n).row for n in (3, 4, 9)] == [3, 0, 1]


@each_suffix
@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(0, 5000), min_size=1, max_size=30),
    max_bytes=st.integers(12_000, 40_000),
)
@pytest.mark.slow
def test_max_bytes_bounds_the_file(suffix, sizes, max_bytes, new_folder):
    arrays = [np.frombuffer(random.Random(n).randbytes(n), np.uint8) for n in sizes]
    with ShardWriter(new_folder() / f"%d{suffix}", max_bytes=max_bytes) as writer:
        for number, array in enumerate(arrays):
            writer.write({"__key__": f"{'é' * 60}{number}", "x": {"é" * 40: array}, "txt": "ü"})
    assert all(path.stat().st_size <= max_bytes for path in writer.paths)
    read = IndexedShardDataset(writer.index, nested=True)
    assert [sample["x", "é" * 40].tolist() for sample in read] == [a.tolist() for a in arrays]


@each_suffix
def test_shards_are_filled_close_to_max_bytes(suffix, folder):
    with ShardWriter(folder / f"%d{suffix}", max_bytes="100kB") as writer:
        for number in range(300):
            writer.write({"npy": np.random.default_rng(number).integers(9, size=2000, dtype="u1")})
    sizes = [path.stat().st_size for path in writer.paths[:-1]]
    assert 90_000 < min(sizes) <= max(sizes) <= 100_000


@each_suffix
def test_a_sample_over_max_bytes_has_a_shard_to_itself(suffix, folder):
    writer = ShardWriter(folder / f"%d{suffix}", max_bytes=10_000)
    writer.write({"npy": np.zeros(1)})
    with pytest.warns(TdfsWarning, match="shard to itself"):
        writer.write({"npy": np.random.default_rng(0).random(5000)})
    writer.write({"npy": np.zeros(1)})
    writer.close()
    assert [writer.index.locate(n).shard for n in range(3)] == [f"{n}{suffix}" for n in range(3)]


def test_tar_zst_is_the_tar_in_frames_with_a_seek_table(tmp_path):
    payloads = [random.Random(n).randbytes(50_000) * 2 for n in range(12)]
    for name in ("a.tar", "a.tar.zst"):
        with ShardWriter(tmp_path / name.replace(".", "") / name) as writer:
            for payload in payloads:
                writer.write({"bin": payload})
    tar, packed = (tmp_path / "atar/a.tar").read_bytes(), writer.paths[0].read_bytes()
    assert run("zstd", "-dc", writer.paths[0]).stdout == tar
    frames, flags, magic = struct.unpack("<IBI", packed[-9:])
    assert (frames > 3, flags, magic) == (True, 0, 0x8F92EAB1)
    table_at = len(packed) - 9 - 8 * frames
    assert struct.unpack_from("<II", packed, table_at - 8) == (0x184D2A5E, 8 * frames + 9)
    offset = start = 0
    for length, size in struct.iter_unpack("<II", packed[table_at:-9]):
        frame = packed[offset : offset + length]
        assert run("zstd", "-dc", input=frame).stdout == tar[start : start + size]
        offset, start = offset + length, start + size
    assert (offset, start) == (table_at - 8, len(tar))
    assert writer.index.read([11, 2]) == [{"bin": payloads[11]}, {"bin": payloads[2]}]


@each_suffix
def test_equal_samples_give_equal_files(suffix, tmp_path):
    first, second = (write_numbers(tmp_path / n / f"a{suffix}", range(5)) for n in "ab")
    assert first.paths[0].read_bytes() == second.paths[0].read_bytes()


@pytest.mark.parametrize(
    ("pattern", "options", "cause"),
    [
        ("a-%d.zip", {}, "must end in"),
        ("a.tar", {"max_samples": 2}, "needs a number"),
        ("a-%s.tar", {"max_bytes": 2}, "needs a number"),
        ("a-%d-%d.tar", {}, "more than one number"),
        ("%d/a.tar", {}, "not in a folder"),
        (".a-%d.tar", {}, "starts with a dot"),
        ("s3://bucket/a-%d.tar", {}, "local path"),
        ("a-%d.tar", {"max_samples": 0}, "max_samples must be"),
        ("a-%d.tar", {"max_samples": 1.5}, "max_samples must be"),
        ("a-%d.tar", {"max_bytes": "lots"}, "not a size"),
    ],
)
def test_bad_arguments(pattern, options, cause, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match=cause):
        ShardWriter(pattern, **options)
    assert not names_in(folder)


@each_suffix
def test_awkward_paths(suffix, tmp_path):
    folder = tmp_path / "50% off? #1 'a' \"b\" [c] {d,e} é☃"
    writer = write_numbers(folder / f"x%%y %s ?#'é-%02d{suffix}", range(3), max_samples=2)
    assert names_in(folder) == ["tdfs.sqlite", *(f"x%y %s ?#'é-0{n}{suffix}" for n in (0, 1))]
    assert numbers_in(writer.index) == [0, 1, 2]
    assert numbers_in(write_numbers(folder / f"[*]-%d{suffix}", [7]).index) == [7]


def test_nothing_is_overwritten_unasked(folder):
    (folder / "s-07.tar").write_bytes(b"mine")
    with pytest.raises(FileExistsError, match=r"s-07\.tar: already exists") as raised:
        ShardWriter(folder / "s-%02d.tar")
    assert isinstance(raised.value, TdfsError)
    assert names_in(folder) == ["s-07.tar"]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_file_that_appears_meanwhile_is_not_overwritten(has_hard_links, folder, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    writer = ShardWriter(folder / "s-%d.tar", max_samples=2)
    for number in range(3):
        writer.write({"cls": number})
    (folder / "s-1.tar").write_bytes(b"mine")
    with pytest.raises(TdfsError, match=r"s-1\.tar: appeared"):
        writer.close()
    assert (folder / "s-1.tar").read_bytes() == b"mine"
    assert names_in(folder) == ["s-0.tar", "s-1.tar"]
    assert numbers_in(folder / "s-0.tar") == [0, 1]


def test_two_writers_cannot_share_a_pattern(folder):
    with ShardWriter(folder / "s-%d.tar") as first:
        second = ShardWriter(folder / "s-%d.tar", overwrite=True)
        first.write({"cls": 1})
        with pytest.raises(TdfsError, match="another writer"):
            second.write({"cls": 2})
    assert numbers_in(folder) == [1]


@each_suffix
def test_overwriting_replaces_the_whole_series_at_close(suffix, folder):
    write_numbers(folder / f"s-%d{suffix}", range(10), max_samples=2)
    numbered_tar(folder / "s-09.tar", [99])
    old = IndexedShardDataset(folder, fields=["cls"])
    with ShardWriter(folder / f"s-%d{suffix}", max_samples=2, overwrite=True) as writer:
        for number in (9, 8, 7, 0):
            writer.write(old[number])
    assert set(names_in(folder)) == {f"s-0{suffix}", f"s-1{suffix}", "s-09.tar", "tdfs.sqlite"}
    assert numbers_in(folder / "tdfs.sqlite") == [9, 8, 7, 0, 99]
    assert numbers_in(writer.index) == [9, 8, 7, 0]


def failing_after(count):
    yield from range(100, 100 + count)
    raise KeyError("the caller's own")


@each_suffix
def test_an_exception_keeps_all_that_was_written(suffix, folder):
    with pytest.raises(KeyError, match="caller's own"):
        write_numbers(folder / f"s-%d{suffix}", failing_after(3), max_samples=2)
    assert names_in(folder) == [f"s-0{suffix}", f"s-1{suffix}"]
    assert numbers_in(folder) == [100, 101, 102]


def test_an_exception_while_overwriting_keeps_the_old_shards(folder):
    write_numbers(folder / "s-%d.tar", range(5), max_samples=2)
    before = names_in(folder)
    with pytest.raises(KeyError):
        write_numbers(folder / "s-%d.tar", failing_after(3), max_samples=2, overwrite=True)
    assert (names_in(folder), numbers_in(folder)) == (before, list(range(5)))


def test_overwriting_with_nothing_keeps_the_old_shards(folder):
    write_numbers(folder / "s-%d.tar", [1])
    with pytest.warns(TdfsWarning, match="older shards were kept"):
        write_numbers(folder / "s-%d.tar", [], overwrite=True)
    assert numbers_in(folder / "tdfs.sqlite") == [1]


def test_two_series_in_one_folder(folder):
    with (
        ShardWriter(folder / "train-%05d.tar") as train,
        ShardWriter(folder / "val-%05d.tdz") as val,
    ):
        for number in range(6):
            (val if number % 3 == 0 else train).write({"cls": number})
    assert (numbers_in(train.index), numbers_in(val.index)) == ([1, 2, 4, 5], [0, 3])
    assert numbers_in(folder / "tdfs.sqlite") == [1, 2, 4, 5, 0, 3]


def test_a_damaged_neighbour_does_not_cost_the_index(folder):
    (folder / "other.tar").write_bytes(b"not a tar")
    with pytest.warns(TdfsWarning, match=r"only the new shards.*other\.tar"):
        writer = write_numbers(folder / "s-%d.tar", range(3))
    assert numbers_in(Index(writer.index.path)) == [0, 1, 2]


def test_closing(folder):
    writer = ShardWriter(folder / "s-%d.tar")
    with pytest.raises(TypeError, match="dict or a TensorDict"):
        writer.write([1])
    writer.close()
    writer.close()
    assert not names_in(folder)
    with pytest.raises(TdfsError, match="no index"):
        _ = writer.index
    with pytest.raises(TdfsError, match="closed"):
        writer.write({"cls": 1})


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TdfsError, match="file: cannot write there: Not a directory"):
        ShardWriter(tmp_path / "file" / "s-%d.tar")
