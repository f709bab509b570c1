"""Columns that are taken from headers."""

import gzip
import io
import struct
import zipfile

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from tensordict import TensorDict

from indexer.content import InMemory
from indexer.decoders.stored_value import StoredValue
from indexer.schema import Field, Kind
from tdfs import IndexedShardDataset, QueryError, RemoteError, TdfsWarning, build_index
from tests.support.shards import one_mds_value, write_tar, write_zip
from tests.support.tools import bytes_read


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def image(kind, width, height, **options):
    noise = np.random.default_rng(0).integers(0, 255, (height, width, 3), np.uint8)
    return saved(Image.fromarray(noise).save, kind, **options)


def sound(kind, frames):
    noise = np.random.default_rng(0).uniform(-1, 1, frames)
    return saved(soundfile.write, noise, 8000, format=kind)


def columns(index, *names):
    return [IndexedShardDataset(index).column(name).tolist() for name in names]


@pytest.mark.parametrize("container", ["tar", "tar.gz", "zip"])
@pytest.mark.parametrize("attaches", [False, True])
def test_each_measure(container, attaches, tmp_path):
    images = [image(kind, 30, 20) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP")]
    images += [image("JPEG", 30, 20, icc_profile=bytes(200_000))]
    images += [image("WEBP", 30, 20, lossless=True), image("WEBP", 30, 20, icc_profile=b"x")]
    members = {}
    for n, raw in enumerate(images):
        members[f"{n}.jpg"] = raw
        members[f"{n}.npy.gz"] = gzip.compress(saved(np.save, np.zeros((n, 5))))
        members[f"{n}.wav"] = sound(("WAV", "FLAC", "OGG")[n % 3], 4000 * (n + 1))
        members[f"{n}.json"] = b'{"width": 7}'
    path = tmp_path / f"a.{container}"
    if container == "zip":
        write_zip(path, members, zipfile.ZIP_DEFLATED)
    else:
        write_tar(path, members, "w:gz" if "gz" in container else "w")
    specs = {"w": "jpg.width", "h": "jpg.height", "n": "npy.gz.length", "s": "wav.duration"}
    specs["said"] = "json.width"
    index = (
        build_index(path).attach(columns=specs) if attaches else build_index(path, columns=specs)
    )
    seconds = [(n + 1) / 2 for n in range(9)]
    assert columns(index, *specs) == [[30] * 9, [20] * 9, list(range(9)), seconds, [7] * 9]


def test_tensordict_fields(tmp_path):
    TensorDict({"obs": {"x": torch.zeros(2, 5, 3)}}, [2]).memmap(tmp_path / "td")
    assert columns(build_index(tmp_path, columns={"n": "obs/x.length"}), "n") == [[5, 5]]


@pytest.mark.parametrize(
    ("encoding", "raw", "name", "expected"),
    [
        ("jpeg", image("JPEG", 9, 4), "width", 9),
        ("pil", struct.pack("<III", 2, 3, 1) + b"L" + bytes(6), "height", 3),
        ("bytes", sound("WAV", 2000), "duration", 0.25),
        ("ndarray:uint8", bytes([2 << 2, 3, 2]) + bytes(6), "length", 3),
    ],
)
def test_mds_columns(tmp_path, encoding, raw, name, expected):
    one_mds_value(tmp_path, encoding, raw)
    assert columns(build_index(tmp_path, columns={"m": f"x.{name}"}), "m") == [[expected]]


def test_only_headers_are_read(tmp_path):
    large = {"jpg": image("JPEG", 1500, 1500), "webp": image("WEBP", 900, 900, method=0)}
    large |= {"flac": sound("FLAC", 500_000), "npy": saved(np.save, np.zeros(200_000))}
    members = {f"{n}.{field}": raw for n in range(4) for field, raw in large.items()}
    tar = write_tar(tmp_path / "a.tar", members)
    specs = {"a": "jpg.width", "b": "webp.width", "c": "flac.duration", "d": "npy.length"}
    build_index(tar, columns=specs, output=tmp_path / "imports.sqlite")
    index, before = build_index(tar), bytes_read()
    index = index.attach(columns=specs)
    assert bytes_read() - before < tar.stat().st_size / 10
    assert [values[3] for values in columns(index, *specs)] == [1500, 900, 62.5, 200_000]


def test_an_unreadable_header_is_null(tmp_path):
    good = image("JPEG", 30, 20)
    members = {"a.jpg": good, "b.jpg": b"<html>", "c.jpg": good[:40], "d.jpg": b""}
    members |= {"a.wav": sound("WAV", 8000)[:-100], "b.wav": sound("WAV", 8000)}
    tar = write_tar(tmp_path / "a.tar", sorted(members.items()))
    with pytest.warns(TdfsWarning) as caught:
        index = build_index(tar, columns={"w": "jpg.width"}).attach(columns={"s": "wav.duration"})
    assert "w is NULL for 3 samples" in str(caught[0].message)
    assert "a.tar, row 1: not an image" in str(caught[0].message)
    assert "s is NULL for 1 sample" in str(caught[-1].message)
    nan = float("nan")
    np.testing.assert_equal(columns(index, "w", "s"), [[30, nan, nan, nan], [nan, 1, nan, nan]])


@pytest.mark.parametrize(
    ("raw", "name"), [(image("JPEG", 9, 9), "width"), (sound("FLAC", 900), "duration")]
)
def test_a_failed_read_is_not_taken_for_damage(raw, name):
    class Failing(InMemory):
        def read(self, offset, size):
            if offset + size > 40:
                raise RemoteError("down")
            return super().read(offset, size)

    with pytest.raises(RemoteError):
        StoredValue(Field(("bin",), Kind.FILE), Failing(raw)).measure(name)


def test_a_wrong_measure_is_answered_with_the_right_ones(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.jpg": image("JPEG", 3, 2)})
    with pytest.raises(QueryError, match=r"try jpg\.width or jpg\.height"):
        build_index(tar, columns={"w": "jpg.widht"})


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        ("wav;flac.duration", [0.25, 0.5, 1]),
        ("flac;wav.duration", [0.25, 0.5, 2]),
        ("ogg;wav.duration;flac.duration", [0.25, 0.5, 1]),
        ("m.png;m.jpg.width", [3, 4, 5]),
        ("cls;label.cls", [7, 8, 9]),
        ("json;meta.json.gz.n", [1, 2, 3]),
        ("json.n;meta.json.gz.other", [1, 20, 3]),
        ("json.a;b;meta.json.gz.n", [10, 2, 30]),
        ("json.x;y.z", [4, -1, 6]),
    ],
)
def test_a_column_takes_the_first_alternative_that_a_sample_has(tmp_path, spec, values):
    members = {
        "0.wav": sound("WAV", 2000),
        "0.m.png": image("PNG", 3, 9),
        "0.cls": b"7",
        "0.json": b'{"n": 1, "a": 10, "x;y": {"z": 4}}',
        "1.flac": sound("FLAC", 4000),
        "1.m.jpg": image("JPEG", 4, 9),
        "1.label.cls": b"8",
        "1.meta.json.gz": gzip.compress(b'{"n": 2, "other": 20}'),
        "2.flac": sound("FLAC", 16000),
        "2.wav": sound("WAV", 8000),
        "2.m.png": image("PNG", 5, 9),
        "2.cls": b"9",
        "2.json": b'{"n": 3, "a": 30, "x;y": {"z": 6}}',
    }
    tar = write_tar(tmp_path / "a.tar", members)
    scanned = build_index(tar, output=tmp_path / "scanned.sqlite", columns={"c": spec})
    for index in (scanned, build_index(tar).attach(columns={"c": spec})):
        assert np.nan_to_num(columns(index, "c")[0], nan=-1).tolist() == values
