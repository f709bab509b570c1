"""Fields as values, against WebDataset's writer and Pillow."""

import gzip
import io
import pickle
import struct
import sys
import weakref
import zlib
from fractions import Fraction

import cbor2
import msgpack
import numpy as np
import pytest
import torch
from PIL import Image
from webdataset import tenbin

from tdfs import DecodeError, IndexedShardDataset, TdfsWarning
from tests.support.shards import image_bytes, write_tar
from tests.support.tools import run

PIXELS = np.random.default_rng(0).integers(0, 65536, (4, 5, 4), dtype=np.uint16)
RGB = PIXELS[..., :3].astype(np.uint8)


@pytest.fixture
def decoded(new_folder):
    def decode(field, data, **options):
        tar = write_tar(new_folder() / "a.tar", {f"k.{field}": data})
        return IndexedShardDataset(tar, **options)[0][field]

    return decode


def saved_by(save, *values, **named):
    file = io.BytesIO()
    save(file, *values, **named)
    return file.getvalue()


def torch_bytes(value):
    return saved_by(lambda file: torch.save(value, file))


def deep_png(pixels, colour_type):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


@pytest.mark.parametrize(
    ("field", "data", "expected"),
    [
        ("txt", "é\nb".encode(), "é\nb"),
        ("txt", "\ufeffé\r\nb".encode(), "é\nb"),
        ("json", b'\xef\xbb\xbf{\r\n"a": 0.1}\r\n', {"a": 0.1}),
        ("meta.json.gz", gzip.compress(b"[1]"), [1]),
        ("wav.gz", gzip.compress(b"RIFF"), b"RIFF"),
        ("mp", msgpack.packb({1: [b"x"]}), {1: [b"x"]}),
        ("cbor", cbor2.dumps({"a": 2}), {"a": 2}),
        ("flac", b"fLaC", b"fLaC"),
    ],
)
def test_opaque_fields(field, data, expected, decoded):
    assert decoded(field, data) == expected
    assert decoded(field, data, decode=False) == data


@pytest.mark.parametrize("data", [b"17", b"\xef\xbb\xbf17\r\n"])
def test_a_class_is_a_scalar(data, decoded):
    label = decoded("cls", data)
    assert (label.dtype, label.shape, label.item()) == (torch.int64, (), 17)


@pytest.mark.parametrize(
    "array",
    [
        np.float16(2),
        PIXELS,
        np.asfortranarray(RGB),
        np.arange(3, dtype=">i4"),
        np.zeros((0, 2), bool),
    ],
)
def test_arrays_keep_their_dtype(array, decoded):
    tensor = decoded("npy", saved_by(np.save, array))
    assert (tensor.numpy().dtype.name, tensor.shape) == (array.dtype.name, array.shape)
    assert tensor.tolist() == array.tolist()


def test_collections_of_arrays(decoded):
    named = decoded("npz", saved_by(np.savez_compressed, a=RGB, names=np.array(["x"])))
    assert (named["a"].tolist(), named["names"].tolist()) == (RGB.tolist(), ["x"])
    arrays = [RGB, np.arange(3.0)]
    listed = decoded("ten", bytes(tenbin.encode_buffer(arrays)))
    assert [tensor.tolist() for tensor in listed] == [array.tolist() for array in arrays]
    assert decoded("pth", torch_bytes({"w": torch.ones(2)}))["w"].tolist() == [1, 1]
    assert decoded("pt", torch_bytes(torch.ones(2))).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("png", mode) for mode in ("RGB", "RGBA", "L", "P", "1")]
    + [("jpeg", "CMYK"), ("jpeg", "L"), ("webp", "RGB"), ("ppm", "RGB"), ("tiff", "RGB")],
)
def test_images(kind, mode, decoded):
    data = image_bytes(Image.fromarray(RGB).convert(mode), kind)
    tensor = decoded(kind, data)
    assert (tensor.dtype, tensor.is_contiguous()) == (torch.uint8, True)
    assert np.array_equal(tensor.permute(1, 2, 0), Image.open(io.BytesIO(data)).convert("RGB"))
    assert decoded(kind, data, decode="pil").mode == mode


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff"])
@pytest.mark.slow
def test_first_image_of_a_process(kind):
    """Pillow knows a format only once its plugin is loaded, as writing has done in this one."""
    data = image_bytes(Image.fromarray(RGB), kind)
    code = f"import tdfs; print(*tdfs.ImageDecoder()({data!r}).shape[1:], end='')"
    assert run(sys.executable, "-c", code).stdout.decode().split() == list(map(str, RGB.shape[:2]))


@pytest.mark.parametrize(
    ("colour_type", "stored", "shown"),
    [(0, 1, [0, 0, 0]), (4, 2, [0, 0, 0]), (2, 3, [0, 1, 2]), (6, 4, [0, 1, 2])],
)
def test_16_bit_images_keep_their_depth(colour_type, stored, shown, decoded):
    tensor = decoded("png", deep_png(PIXELS[..., :stored], colour_type))
    assert tensor.dtype == torch.uint16
    assert np.array_equal(tensor.permute(1, 2, 0), PIXELS[..., shown])


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("pkl", pickle.dumps([Fraction(1, 3)])),
        ("pyd", pickle.dumps([Fraction(1, 3)])),
        ("pth", torch_bytes([Fraction(1, 3)])),
        ("npy", saved_by(np.save, np.array([Fraction(1, 3)]))),
    ],
)
def test_nothing_is_unpickled_without_leave(field, data, decoded):
    with pytest.raises(DecodeError, match="allow_pickle=True"):
        decoded(field, data)
    assert decoded(field, data, allow_pickle=True)[0] == Fraction(1, 3)


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("txt", "café".encode("latin-1")),
        ("json", "{}".encode("utf-16")),
        ("cls", b"cat"),
        ("png", image_bytes(RGB)[:60]),
        ("jpg", b"%!PS-Adobe-3.0 EPSF-3.0"),
        (
            "npy",
            saved_by(np.save, np.zeros(9)).replace(b"(9,), }" + b" " * 12, b"(9999999999999,), }"),
        ),
        ("txt.gz", b"plain"),
    ],
)
def test_a_failure_names_the_place_and_the_way_to_the_bytes(field, data, decoded):
    message = rf"a\.tar: sample 'k', field '{field}'.*decode=\{{'{field}': bytes\}}"
    with pytest.raises(DecodeError, match=message):
        decoded(field, data)
    assert decoded(field, data, decode={field: bytes}) == data


def test_a_mapping_overrides_by_field_or_extension(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"k.a.txt": b"12", "k.b.txt": b"ab", "k.cls": b"3"})
    decode = {"txt": bytes.upper, "a.txt": lambda raw: np.frombuffer(raw, np.uint8)}
    batch = IndexedShardDataset(tar, decode=decode)[[0]]
    assert (batch["a.txt"].tolist(), batch["b.txt"], batch["cls"]) == ([[49, 50]], [b"AB"], 3)


def test_a_mapping_that_names_nothing_is_warned_of(tmp_path, recwarn):
    tar = write_tar(tmp_path / "a.tar", {"k.seg.jpg": b""})
    IndexedShardDataset(tar, decode={"jpeg": bytes, "jpg": bytes})
    assert not recwarn
    with pytest.warns(TdfsWarning, match="names no field or extension: 'jpeg'"):
        IndexedShardDataset(tar, decode={"jpeg": bytes})


@pytest.mark.parametrize(
    "passed_through",
    [
        lambda tar, look: IndexedShardDataset(tar, transform=lambda sample: look(sample["bmp"])),
        lambda tar, look: IndexedShardDataset(tar).map(lambda sample: look(sample["bmp"])),
        lambda tar, look: IndexedShardDataset(tar).rename(image="bmp").map_dict(image=look),
    ],
    ids=["transform", "map", "map_dict"],
)
def test_a_function_gets_large_images_a_few_at_a_time(passed_through, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(9, 800, 800, 3), dtype=np.uint8)
    members = {f"{n}.bmp": image_bytes(image, "bmp") for n, image in enumerate(pixels)}
    members |= {"1.txt": b"another layout", "9.bmp": b"broken".ljust(4 << 20)}
    order, held = [8, 1, 0, 7, 2, 1, 3, 4, 5, 6], []

    def look(image):
        assert sum(earlier() is not None for earlier in held) <= 3
        assert np.array_equal(image.permute(1, 2, 0), pixels[order[len(held)]])
        held.append(weakref.ref(image))
        return 0

    dataset = passed_through(write_tar(tmp_path / "a.tar", members), look)
    with pytest.raises(DecodeError, match="sample '9', field 'bmp'"):
        dataset[[*order, 9]]
    assert len(held) == len(order)
