"""What is written as MDS is what mosaicml-streaming reads."""

import datetime as dt
import errno
import fcntl
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict, lazy_stack

from benchmarks.peers import import_streaming
from tdfs import IndexedShardDataset, ShardWriter, TdfsError, TdfsWarning
from tests.support.compare import plain
from tests.support.shards import image_bytes, rollout, write_samples
from tests.support.tfrecords import example, write_records
from tests.support.tools import FIXTURES, python, unavailable

PIXELS = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
DTYPES = [f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)]
DTYPES.remove("float8")
either_form = pytest.mark.parametrize("suffix", [".mds", ".mds.zst"])


@pytest.fixture(scope="module")
def streaming():
    try:
        return import_streaming()
    except ImportError as error:
        unavailable(f"`make test` installs mosaicml-streaming: {error}")


@pytest.fixture
def streamed(streaming, new_folder):
    """The samples that streaming's reader gives, from a copy since it inflates shards in place."""

    def read(folder):
        copy, samples = new_folder(), []
        for entry in manifest(folder):
            stored = entry["zip_data"] or entry["raw_data"]
            data = (folder / stored["basename"]).read_bytes()
            raw = streaming.base.compression.decompress(entry["compression"], data)
            assert (len(data), len(raw)) == (stored["bytes"], entry["raw_data"]["bytes"])
            (copy / entry["raw_data"]["basename"]).write_bytes(raw)
            shard = streaming.base.format.reader_from_json(str(copy), None, entry)
            samples += [shard[row] for row in range(len(shard))]
        return samples

    return read


def manifest(folder):
    return json.loads((folder / "index.json").read_text())["shards"]


def listed(folder):
    return [(entry["zip_data"] or entry["raw_data"])["basename"] for entry in manifest(folder)]


def write(pattern, samples, **options):
    with ShardWriter(pattern, **options) as writer:
        for sample in samples:
            writer.write(sample if isinstance(sample, dict | TensorDict) else {"n": sample})
    return writer


def numbers(folder):
    return IndexedShardDataset(folder)[:]["n"].tolist()


def comparable(value):
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    return np.asarray(value).tolist() if isinstance(value, Image.Image) else repr(value)


@pytest.mark.slow
@either_form
def test_every_kind_of_value(folder, suffix, streamed):
    same = {
        "__key__": "cat/7.a",
        "Text": "é\r\n",
        "no text": "",
        "image": b"\0raw",
        "int": -3,
        "huge": 1 << 70,
        "flag": True,
        "none": None,
        "list": [1, "a", {"b": None}],
        "price": Decimal("1.50"),
        "picture": Image.fromarray(PIXELS),
        "empty": np.zeros((0, 3), "f4"),
        "long": np.arange(70_000, dtype="i2"),
        "strided": np.arange(600).reshape(2, 300).T,
        **{f"one {name}": np.dtype(name).type(7) for name in DTYPES if name != "int64"},
        **{name: np.arange(6, dtype=name).reshape(2, 3) for name in DTYPES},
    }
    files = {"jpg": image_bytes(PIXELS, "jpeg"), "mask.png": image_bytes(PIXELS)}
    write(folder / f"a{suffix}", [same | files | {"obs": {"x": torch.ones(2)}}] * 2)
    expected = same | {"obs.x": np.ones(2, "f4"), "mask.png": Image.fromarray(PIXELS)}
    _, sample = streamed(folder)
    assert sample.pop("jpg").format == "JPEG"
    assert {k: comparable(v) for k, v in sample.items()} == {
        k: comparable(v) for k, v in expected.items()
    }
    read = IndexedShardDataset(folder)[1]
    assert (read["__key__"], read["empty"].shape, read["flag"]) == ("cat/7.a", (0, 3), True)
    assert read["strided"].tolist() == same["strided"].tolist()
    stored = IndexedShardDataset(folder, decode=False)[1]
    assert {name: stored[name] for name in files} == files


@pytest.mark.slow
def test_the_files_are_those_of_streamings_writer(folder, out, streaming):
    samples = [{"n": n, "x": np.ones((n + 1, 300), "f2"), "t": "é" * n} for n in range(5)]
    columns = {"n": "int", "x": "ndarray", "t": "str"}
    with streaming.MDSWriter(out=str(out), columns=columns, size_limit=None) as writer:
        for sample in samples:
            writer.write(sample)
    write(folder / "shard.%05d.mds", samples)
    for name in ("shard.00000.mds", "index.json"):
        assert (folder / name).read_bytes() == (out / name).read_bytes()


@pytest.mark.slow
def test_streaming_dataset_and_overwriting_what_it_inflated(folder, streaming):
    code = """
        import sys
        from benchmarks.peers import import_streaming
        streaming = import_streaming()
        print([s["n"] for s in streaming.StreamingDataset(local=sys.argv[1], batch_size=1)])
    """
    samples = [{"n": n, "data": random.Random(n).randbytes(200_000)} for n in range(5)]
    write(folder / "a-%d.mds.zst", samples, max_samples=3)
    write(folder / "b.mds", samples[:1])
    assert python(code, folder, cwd=FIXTURES.parents[1]).strip() == "[0, 1, 2, 3, 4, 0]"
    assert (folder / "a-1.mds").exists()
    write(folder / "a-%d.mds.zst", [samples[4]], overwrite=True)
    assert sorted(path.name for path in folder.glob("*.mds*")) == ["a-0.mds.zst", "b.mds"]
    assert numbers(folder) == [4, 0]


@either_form
def test_extend_is_write_and_nested_undoes_the_dots(folder, out, suffix):
    batch = rollout(7)
    with ShardWriter(folder / f"a-%d{suffix}", max_samples=3) as writer:
        writer.extend(batch)
    write(out / f"a-%d{suffix}", batch.unbind(0), max_samples=3)
    assert [path.read_bytes() for path in writer.paths] == [
        (out / name).read_bytes() for name in listed(out)
    ]
    assert manifest(folder)[0]["column_names"] == sorted(batch.flatten_keys().keys())
    assert plain(IndexedShardDataset(folder, nested=True)[:].exclude("__key__")) == plain(batch)


@pytest.mark.parametrize(
    ("sample", "field", "cause"),
    [
        ({"n": 1, "x": torch.tensor([True])}, "x", "no dtype bool.*allow_pickle"),
        ({"n": 1, "x": torch.tensor(True)}, "x", "no dtype bool"),
        ({"n": 1, "o": {"x": torch.ones(2).bfloat16()}}, "o/x", "no dtype bfloat16"),
        ({"n": 1, "x": 1j}, "x", "no dtype complex128"),
        ({"n": 1, "x": dt.date.min}, "x", "pickle"),
        ({"n": 1, "x": "\ud800"}, "x", "surrogate"),
        ({"a.b": 1, ("a", "b"): 2}, "a/b", "two fields would be the column 'a.b'"),
        ({"n": 1, "x": TensorDict()}, "x", "no fields"),
        ({"n": 1, "x": lazy_stack([TensorDict(a=1), TensorDict(b=1)])}, "x", "lazy stack"),
        ({"n": 1, "x": 1}, "x", "the first sample lacks it"),
        ({"n": 1, "__key__": "k"}, "__key__", "the first sample lacks it"),
        ({"z": 1}, "n", "missing"),
        ({"n": 0.5}, "n", "float64, but as int"),
        ({}, None, "no fields"),
    ],
)
@pytest.mark.parametrize("max_samples", [1, 5])
def test_a_refusal_names_the_field_and_loses_nothing(folder, sample, field, cause, max_samples):
    with ShardWriter(folder / "a-%d.mds", max_samples=max_samples) as writer:
        writer.write({"n": 0})
        with pytest.raises(TdfsError, match=cause) as refusal:
            writer.write(sample)
        writer.write({"n": 2})
    assert (refusal.value.field, numbers(folder)) == (field, [0, 2])


def test_a_batch_with_one_odd_row_is_refused_whole(folder):
    with ShardWriter(folder / "a-%d.mds", max_samples=1) as writer:
        with pytest.raises(TdfsError, match=r"row 2 of the batch.*'m'"):
            writer.extend(lazy_stack([TensorDict(n=0), TensorDict(n=1), TensorDict(n=2, m=2)]))
        writer.write({"n": 0.5})
    assert numbers(folder) == [0.5]


@pytest.mark.slow
def test_pickles_when_allowed(folder, out, pack, streamed):
    half, mask = torch.rand(3).bfloat16(), np.array([True, False])
    write(folder / "a.mds", [{"half": half, "mask": mask, "day": dt.date.min}], allow_pickle=True)
    assert "--allow-pickle" in pack(folder, out / "a.mds", status=1)
    pack(folder, out / "a.mds", "--allow-pickle")
    (sample,) = streamed(out)
    assert plain(sample["half"]) == plain(half)
    assert (comparable(sample["mask"]), sample["day"]) == (comparable(mask), dt.date.min)


@either_form
@pytest.mark.parametrize("limit", [900, 4000])
def test_max_bytes(folder, suffix, limit):
    samples = [{"n": n, "data": random.Random(n).randbytes(n * 5)} for n in range(50)]
    sizes = [
        p.stat().st_size for p in write(folder / f"%d{suffix}", samples, max_bytes=limit).paths
    ]
    assert limit * 0.7 < max(sizes) <= limit
    assert numbers(folder) == list(range(50))


def test_the_manifest_lists_each_shard_as_it_is_finished(folder):
    writer = ShardWriter(folder / "a-%d.mds", max_samples=2)
    for n in range(5):
        writer.write({"n": n})
    assert (listed(folder), numbers(folder)) == (["a-0.mds", "a-1.mds"], [0, 1, 2, 3])
    writer.close()


def test_a_shard_that_cannot_be_listed_is_not_kept(folder, monkeypatch):
    writer = ShardWriter(folder / "a-%d.mds", max_samples=1)
    writer.write({"n": 0})

    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", no_room)
        with pytest.raises(TdfsError, match=r"a-1\.mds.*1 sample in 1 shard"):
            writer.write({"n": 1})
    assert [path.name for path in folder.glob("*.mds")] == listed(folder) == ["a-0.mds"]


def test_overwriting_never_lists_a_part_or_a_mix(folder, monkeypatch):
    write(folder / "a-%d.mds", range(3), max_samples=1)
    write(folder / "b-%d.mds", [9])
    with pytest.raises(FileExistsError, match=r"a-0\.mds"):
        ShardWriter(folder / "a-%d.mds.zst")
    seen, sync = [], os.fsync

    def look(descriptor):
        seen.append(tuple(listed(folder)))
        assert all((folder / name).exists() for name in seen[-1])
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", look)
    write(folder / "a-%d.mds.zst", [5, 6], max_samples=1, overwrite=True)
    assert list(dict.fromkeys(seen)) == [
        ("a-0.mds", "a-1.mds", "a-2.mds", "b-0.mds"),
        ("b-0.mds",),
        ("a-0.mds.zst", "a-1.mds.zst", "b-0.mds"),
    ]
    assert numbers(folder) == [5, 6, 9]


def test_deleted_shards_leave_the_manifest(folder):
    for path in write(folder / "a-%d.mds", range(3), max_samples=1).paths:
        path.unlink()
    write(folder / "a-%d.mds", [7])
    assert (listed(folder), numbers(folder)) == (["a-0.mds"], [7])


def test_appending_to_what_streaming_wrote(out):
    shutil.copytree(FIXTURES / "mds" / "zstd", out)
    before = manifest(out)
    sample = {"id": 7, "text": "seven", "x": np.ones(2, np.float32)}
    writer = write(out / "shard.%05d.mds", [sample], append=True)
    assert manifest(out)[:-1] == before
    assert listed(out)[-1] == f"shard.{len(before):05}.mds"
    assert IndexedShardDataset(writer.index)[:]["id"].tolist() == [7]


@pytest.mark.slow
def test_writers_at_once_share_the_manifest(folder):
    patterns = ["a-%d.mds", "a-%d.mds.zst", "a-%d.mds", "b-%d.mds"]
    writers = [ShardWriter(folder / name, max_samples=1, append=True) for name in patterns]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda w: [writers[w].write({"n": n}) for n in range(w, 40, 4)], range(4)))
    for writer in writers:
        writer.close()
    names = [f"a-{n}.mds" for n in range(30)] + [f"b-{n}.mds" for n in range(10)]
    assert [entry["raw_data"]["basename"] for entry in manifest(folder)] == names
    assert sorted(numbers(folder)) == list(range(40))


def test_writers_share_a_folder_without_flock(folder, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    writers = [ShardWriter(folder / f"{name}-%d.mds", max_samples=1) for name in "ab"]
    for number, writer in enumerate(writers):
        writer.write({"n": number})
    for writer in writers:
        writer.close()
    assert numbers(folder) == [0, 1]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("index.json", '{"title": "mine"}', "not an MDS index"),
        ("index.json", "[", "index.json"),
        ("old.mds", "", "old.mds but no index.json"),
    ],
)
def test_a_folder_whose_files_would_be_lost_is_refused(folder, name, text, cause):
    (folder / name).write_text(text)
    with pytest.raises(TdfsError, match=cause):
        ShardWriter(folder / "a-%d.mds", append=True)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {name: text}


def test_a_batch_size_is_warned_of(folder):
    with pytest.warns(TdfsWarning, match="batch size"):
        write(folder / "a.mds", [rollout(2)])


@pytest.mark.slow
def test_packing_a_tar_keeps_keys_and_images(folder, out, pack, streamed):
    photo = image_bytes(PIXELS, "jpeg")
    fields = {"jpg": photo, "txt": "é", "json": {"a": 1}, "obs.state.npy": PIXELS, "wav": b"RIFF"}
    write_samples(folder / "a.tar", [{"__key__": f"d/{n}", "cls": n} | fields for n in range(9)])
    pack(folder, out / "%d.mds.zst", "--nested", "--shuffle", 0, "--max-samples", 4)
    samples = streamed(out)
    order = [sample["cls"] for sample in samples]
    assert order != sorted(order) == list(range(9))
    for sample in samples:
        assert sample["__key__"] == f"d/{sample['cls']}"
        assert (sample["txt"], sample["json"], sample["wav"]) == ("é", {"a": 1}, b"RIFF")
        assert comparable(sample["obs.state"]) == comparable(PIXELS)
    assert IndexedShardDataset(out, decode=False)[0]["jpg"] == photo
    pack(out, folder / "back" / "a.tar")
    assert IndexedShardDataset(folder / "back", decode=False).get("d/3")["jpg"] == photo


@pytest.mark.slow
def test_packing_mds_keeps_every_column_as_it_is(out, pack, streamed):
    source = FIXTURES / "mds" / "all_encodings"
    shutil.copytree(source, out / "old")
    pack(out / "old", out / "new" / "%d.mds", "--max-samples", 1)
    for key in ("column_names", "column_encodings", "column_sizes"):
        assert manifest(out / "new")[0][key] == manifest(source)[0][key]
    old, new = (IndexedShardDataset(out / n, decode=False, as_dict=True) for n in ("old", "new"))
    assert [repr(dict(sample)) for sample in new] == [repr(dict(sample)) for sample in old]
    assert len(streamed(out / "new")) == len(old)


@either_form
def test_runs_are_kept_together(folder, out, pack, suffix):
    samples = [{"n": n // 3, "data": random.Random(n).randbytes(1000)} for n in range(12)]
    write(folder / "a.mds", samples)
    pack(folder, out / f"%d{suffix}", "--keep-together", "n", "--max-bytes", 8500)
    assert [entry["samples"] for entry in manifest(out)] == [6, 6]
    assert list(IndexedShardDataset(out)[:]["data"]) == [sample["data"] for sample in samples]


@pytest.mark.parametrize("sample", [{"n": "one"}, {"m": 1}, {"n": 1, "m": 1}])
def test_appended_samples_have_the_earlier_columns(out, sample):
    with ShardWriter(out / "a-%d.mds") as writer:
        writer.write({"n": 0})
    with ShardWriter(out / "a-%d.mds", append=True) as writer:
        with pytest.raises(TdfsError, match="the shard before"):
            writer.write(sample)
        writer.write({"n": 1})
    assert IndexedShardDataset(out)[:]["n"].tolist() == [0, 1]


def test_a_dict_that_gains_a_tensor(out):
    with ShardWriter(out / "a.mds") as writer:
        writer.write({"info": {"a": 1}})
        with pytest.raises(TdfsError, match=r"'info'.*more than JSON"):
            writer.write({"info": {"a": torch.ones(2)}})


def test_streaming_reads_a_packed_list_of_images(folder, out, pack, streamed):
    rows = [[image_bytes(PIXELS, "png")] * count for count in (1, 2)]
    write_records(folder / "a.tfrecord", [example({"frames": row}) for row in rows])
    pack(folder, out / "a.mds")
    for sample, row in zip(streamed(out), rows, strict=True):
        assert np.array_equal(sample["frames"], [PIXELS] * len(row))
