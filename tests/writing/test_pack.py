"""`tdfs pack`."""

import io
import json
import os
import shutil
import tarfile
import tracemalloc

import numpy as np
import pytest
import tensordict
import tifffile
import torch
from PIL import Image

from tdfs import Index, IndexedShardDataset, build_index
from tests.support.compare import plain
from tests.support.shards import (
    hardlink,
    image_bytes,
    numbered_tars,
    rollout,
    symlink,
    write_samples,
    write_tar,
)
from tests.support.tdz_cases import CASES
from tests.support.tools import FIXTURES, python, run, tdfs

MDS = FIXTURES / "mds"
PIXELS = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)


def members(*paths):
    found = []
    for path in paths:
        with tarfile.open(path) as archive:
            found += [(member.name, archive.extractfile(member).read()) for member in archive]
    return found


def tars(folder):
    return sorted(folder.glob("*.tar"))


def labels(folder):
    return [int(data) for name, data in members(*tars(folder)) if name.endswith(".cls")]


def test_splitting_and_merging_copy_the_bytes(folder, samples, out, tmp_path):
    done = tdfs("pack", folder, out / "t-%02d.tar", "--max-samples", 7)
    assert (done.out, "30 samples in 5 shards" in done.err) == (f"{out}/tdfs.sqlite\n", True)
    assert [len(members(path)) for path in tars(out)] == [14, 14, 14, 14, 4]
    tdfs("pack", out / "tdfs.sqlite", tmp_path / "one" / "all.tar.zst")
    run("zstd", "-d", tmp_path / "one" / "all.tar.zst")
    assert members(tmp_path / "one" / "all.tar") == members(*tars(folder))


def test_tar_to_tar_decodes_nothing_and_needs_no_torch(folder, out):
    source = {"a.jpg": b"broken", "a.npy.gz": b"broken", "a.pkl": b"broken", "b._x": b"", "b.": b""}
    write_tar(folder / "s.tar", source)
    code = """
        import sys
        from tdfs.cli import app
        app(["pack", *sys.argv[1:]], standalone_mode=False)
        print("torch" in sys.modules)
    """
    assert python(code, folder, out / "t.tar").endswith("False\n")
    assert dict(members(out / "t.tar")) == source


def test_shuffling(folder, samples, tmp_path, pack):
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        pack(folder, tmp_path / name / "%d.tar", "--shuffle", seed, "--max-bytes", "20kB")
    a, b, c = (labels(tmp_path / name) for name in "abc")
    assert c != a == b != sorted(a) == sorted(c) == list(range(30))
    assert sorted(members(*tars(tmp_path / "a"))) == members(*tars(folder))
    assert max(path.stat().st_size for path in tars(tmp_path / "a")) <= 20_000


def test_filtering(folder, samples, out, pack):
    build_index(folder, columns={"label": "cls"})
    pack(folder, out / "%d.tar", "--where", "label % 7 = 1", "--field", "cls", "--shuffle", 3)
    assert sorted(members(*tars(out))) == [(f"{n:06}.cls", b"%d" % n) for n in range(1, 30, 7)]


def test_shuffling_holds_only_a_few_samples(folder, out, pack):
    write_tar(folder / "s.tar", [(f"{n}.bin", bytes(1 << 20)) for n in range(128)])
    tracemalloc.start()
    try:
        pack(folder, out / "%d.tar.zst", "--shuffle", 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(build_index(out)), peak < 48 << 20) == (128, True)


def test_members_of_no_sample_are_reported(folder, out, pack):
    source = {"README": b"", "._a.txt": b"", "a.txt": b"1", "b.txt": hardlink("a.txt")}
    write_tar(folder / "s.tar", source | {"c.txt": symlink("gone")})
    said = pack(folder, out / "t.tar")
    assert said.count("not packed") == 3
    assert "files with no dot in their name, in no sample: 1" in said
    assert members(out / "t.tar") == [("a.txt", b"1"), ("b.txt", b"1")]


def test_shards_that_share_keys_keep_every_sample(folder, out, pack):
    write_tar(folder / "0.tar", {"a.cls": b"0", "b.cls": b"1"})
    write_tar(folder / "1.tar", {"a.cls": b"2", "c.cls": b"3"})
    write_tar(folder / "2.tar", {"c.cls": b"4"})
    said = pack(folder, out / "%d.tar")
    assert ("keys repeat" in said, "end early" in said) == (True, True)
    assert IndexedShardDataset(out)[:]["cls"].tolist() == labels(out) == [0, 1, 2, 3, 4]
    assert "2.tar: sample 'c'" in pack(folder, out / "one.tar", status=1)


def test_keys_with_dots_stay_as_they_were_indexed(folder, out, pack):
    write_tar(folder / "s.tar", {"v1.0.txt": b"a", "v1.1.txt": b"b"})
    build_index(folder, split="last")
    pack(folder, out / "t.tar")
    assert IndexedShardDataset(out).get("v1.1")["txt"] == "b"
    write_tar(out.with_name("other") / "mine.tar", {"a.b.txt": b""})
    assert "only the new shards" in pack(folder, out.with_name("other") / "t.tar")
    assert build_index(out.with_name("other") / "mine.tar").read([0]) == [{"b.txt": b""}]


def test_tdz_to_tar_and_back(folder, tmp_path, pack):
    rows = rollout(6).set("jpg", torch.randint(256, (6, 3, 4, 4), dtype=torch.uint8))
    rows.set("half", rows["step"].bfloat16()).set("note", tensordict.NonTensorStack(*"abcdef"))
    rows.save(folder / "r.tdz")
    pack(folder, tmp_path / "tar" / "t.tar")
    state = dict(members(tmp_path / "tar" / "t.tar"))["000000004.obs.state.npy"]
    assert np.load(io.BytesIO(state)).tolist() == rows["obs", "state"][4].tolist()
    pack(tmp_path / "tar", tmp_path / "tdz" / "r.tdz", "--nested")
    assert plain(tensordict.load(tmp_path / "tdz" / "r.tdz").exclude("__key__")) == plain(rows)


def test_tar_to_tdz_and_back(folder, tmp_path, pack):
    source = [
        {"__key__": f"k/{n}", "png": PIXELS + n, "cls": n, "json": {"n": n}, "txt": "é" * n}
        for n in range(3)
    ]
    write_samples(folder / "s.tar", source)
    pack(folder, tmp_path / "tdz" / "r.tdz")
    row = tensordict.load(tmp_path / "tdz" / "r.tdz", allow_pickle=False)[2]
    assert (row["__key__"], row["cls"], row["json"], row["txt"]) == ("k/2", 2, {"n": 2}, "éé")
    assert row["png"].permute(1, 2, 0).tolist() == (PIXELS + 2).tolist()
    pack(tmp_path / "tdz", tmp_path / "cls" / "t.tar", "--field", "cls")
    assert members(tmp_path / "cls" / "t.tar") == [(f"k/{n}.cls", b"%d" % n) for n in range(3)]
    pack(tmp_path / "tdz", tmp_path / "tar" / "t.tar")
    copied = dict(members(tmp_path / "tar" / "t.tar"))
    assert list(copied) == [name for name, _ in members(folder / "s.tar")]
    assert (np.asarray(Image.open(io.BytesIO(copied["k/1.png"]))) == PIXELS + 1).all()


@pytest.mark.parametrize(
    "name",
    [
        "batch_nt", "dtypes", "dim_names", "keys_odd", "lazy_dim1_ragged", "lazy_inside_plain",
        "nested_strided", "nontensor_pickle", "stack_2d_dim0", "stack_bytes_pickle",
    ],
)  # fmt: skip
def test_tdz_to_tdz(name, folder, out, pack):
    saved = CASES[name](folder / "r.tdz")
    flags = ["--allow-pickle"] if "pickle" in name else []
    if flags:
        assert "r.tdz: row 0: field" in pack(folder, out / "%d.tdz", status=1)
    pack(folder, out / "%d.tdz", "--max-samples", 3, *flags)
    shards = [tensordict.load(out / f"{n}.tdz", allow_pickle=bool(flags)) for n in (0, 1)]
    assert [plain(shards[n // 3][n % 3]) for n in range(4)] == [plain(saved[n]) for n in range(4)]


@pytest.mark.parametrize("suffix", [".tar", ".tdz"])
def test_mds_as_a_source(suffix, out, tmp_path, pack):
    source = shutil.copytree(MDS / "all_encodings", tmp_path / "mds")
    expected = json.loads((source / "expected.json").read_text())["samples"]
    options = []
    if suffix == ".tdz":  # which needs a pickle for bytes, and has no place for transparency
        for columns in expected:
            del columns["pil"]
        options = ["--allow-pickle", *(f"--field={name}" for name in expected[0])]
    pack(source, out / f"%d{suffix}", *options)
    copies = IndexedShardDataset(out, nested=True, allow_pickle=suffix == ".tdz")
    for copy, columns in zip(copies, expected, strict=True):
        assert set(copy.keys()) - {"__key__"} == set(columns)
        for name, column in columns.items():
            if column["type"] == "images":
                assert sorted(copy[name].keys()) == [str(n) for n in range(len(column["value"]))]
            elif column.get("value") == [] and suffix == ".tar":
                assert copy[name, "json"] == []  # other samples have images under the name
            elif column["type"] == "image":
                image = Image.frombytes(
                    column["mode"], column["size"], bytes.fromhex(column["hex"])
                )
                pixels = np.asarray(image.convert("RGB"))
                assert copy[name].permute(1, 2, 0).tolist() == pixels.tolist()
            elif column["type"] == "bytes":
                assert copy[name].hex() == column["hex"]
            else:
                value = copy[name].tolist() if torch.is_tensor(copy[name]) else copy[name]
                assert value == column["value"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("wav", b"RIFF", "--allow-pickle"),
        ("pkl", b"\x80\x04K\x01.", "can run any code"),
        ("jpg", b"broken", "not an image"),
        ("png", image_bytes(np.zeros((2, 2, 4), np.uint8)), "transparency"),
        ("meta.json", b"{}", "rename"),
    ],
)
def test_what_a_tdz_cannot_hold_is_an_error(name, data, cause, folder, out, pack):
    write_tar(folder / "s.tar", {"a.cls": b"1", f"b.{name}": data})
    said = pack(folder, out / "%d.tdz", status=1)
    assert f"s.tar: sample 'b': field '{name}'" in said
    assert cause in said
    assert not os.listdir(out)


def test_loose_files(tmp_path, pack):
    folder = tmp_path / "50% off? #1 'a' é"
    names = ["cat/2.JPG", "cat/2.cls", "cat/10.jpg", "dog/1.seg.png", "é '%d'.txt"]
    for name in [*names, "README", ".git/a.txt", "__MACOSX/a.txt", "out/old.txt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "dog/up").symlink_to(folder)
    (folder / "dog/gone.txt").symlink_to("nowhere")
    (folder / "dog/1.txt").symlink_to("../README")
    os.mkfifo(folder / "pipe.txt")
    said = pack("--files", folder, folder / "out" / "%d.tar", "--max-samples", 2)
    expected = [(name, name.encode()) for name in names]
    expected.insert(4, ("dog/1.txt", b"README"))
    assert members(*tars(folder / "out")) == expected
    assert said.count("not packed") == 5
    assert "broken links and special files: 2, such as dog/gone.txt" in said
    assert len(build_index(folder / "out")) == 4


def test_loose_files_with_dots_into_a_tdz(folder, out, pack):
    for number in range(3):
        np.save(folder / f"run.{number}.npy", np.full(2, number))
    pack("--files", folder, out / "a.tdz", "--split", "last")
    loaded = tensordict.load(out / "a.tdz")
    assert loaded["npy"].tolist() == [[0, 0], [1, 1], [2, 2]]
    assert list(loaded["__key__"]) == ["run.0", "run.1", "run.2"]


def test_output_that_overlaps_the_source(folder, samples, tmp_path, pack):
    before = members(*tars(folder))
    (tmp_path / "link").symlink_to(folder)
    assert "part of the source" in pack(folder, tmp_path / "link/s-%d.tar", "--overwrite", status=2)
    assert members(*tars(folder)) == before
    assert "twice" in pack(folder, folder / "t-%d.tar")


def test_overwriting(folder, samples, out, pack):
    pack(folder, out / "%d.tar", "--max-samples", 10)
    assert "0.tar: already exists (3 shards in all)" in pack(folder, out / "%d.tar", status=1)
    pack(folder, out / "%d.tar", "--overwrite", "--where", "number > 99", status=1)
    assert labels(out) == list(range(30))
    pack(folder, out / "%d.tar", "--overwrite", "--where", "number < 2")
    assert (labels(out), len(build_index(out / "tdfs.sqlite"))) == ([0, 1], 2)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["shards", "out/%d.zip"], 2, "must end in"),
        (["shards", "out/a.tar", "--max-samples", "2"], 2, "needs a number"),
        (["shards", "out/%d.tar", "--max-bytes", "lots"], 2, "not a size"),
        (["shards", "out/%d.tar", "--max-bytes", "0"], 2, "from 1"),
        (["shards", "out/%d.tar", "--files", "--where", "1"], 2, "need shards"),
        (["shards", "out/%d.tar", "--split", "last"], 2, "goes with --files"),
        (["shards", "out/%d.tar", "--nested"], 2, ".tdz"),
        (["shards", "shards/%d.tar", "--files"], 2, "among the files"),
        (["shards", "out/%d.tar", "--where", "nonsense"], 1, "nonsense"),
        (["shards", "out/%d.tar", "--field", "nonsense"], 1, "nonsense"),
        (["shards", "shards/s-0.tar/%d.tar"], 1, "Not a directory"),
        (["missing", "out/%d.tar"], 1, "no such file"),
        (["missing", "out/%d.tar", "--files"], 1, "No such file"),
    ],
)
def test_failures(arguments, status, cause, folder, out, pack, monkeypatch):
    numbered_tars(folder, 1, 2)
    monkeypatch.chdir(folder.parent)
    assert cause in pack(*arguments, status=status)
    assert not out.exists()


@pytest.mark.slow
def test_loose_names_with_dots_point_to_split_last(tmp_path):
    (tmp_path / "cats").mkdir()
    for number in range(40):
        (tmp_path / "cats" / f"cat.{number}.jpg").write_bytes(b"x")
    command = ["pack", "--files", tmp_path / "cats"]
    assert "index with --split last" in tdfs(*command, tmp_path / "first" / "a.tar").err
    done = tdfs(*command, tmp_path / "last" / "a.tar", "--split", "last")
    assert "any other index of these shards needs --split last" in done.err
    with pytest.warns(UserWarning, match="--split last"):
        Index(tmp_path / "last" / "a.tar")


def test_a_brace_list_is_no_pattern(samples, folder, tmp_path):
    assert "%05d" in tdfs("pack", folder, tmp_path / "a-{0..3}.tar", status=2).err


def test_pixels_never_lose_a_band(pack, tmp_path, out):
    file, pixels = io.BytesIO(), np.ones((2, 3, 4), np.uint8)
    tifffile.imwrite(file, pixels, photometric="rgb", extrasamples=["unspecified"])
    source = write_tar(tmp_path / "a.tar", {"a.tif": file.getvalue()})
    assert "more bands" in pack(source, out / "a.tdz", status=1)
