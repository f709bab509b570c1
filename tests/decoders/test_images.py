"""An image is the array that was written, a part of it with a warning, or an error."""

import io
import itertools
import struct
import warnings
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile, PngImagePlugin

from tdfs import DecodeError, IndexedShardDataset, TdfsWarning
from tests.support.decoding import decode_image
from tests.support.shards import one_mds_value, write_tar
from tests.support.tools import FIXTURES

RANDOM = np.random.default_rng(0)
RGB = RANDOM.integers(0, 256, (20, 24, 3), dtype=np.uint8)


def decode(raw):
    """Channels last, and what was warned of."""
    pixels, warned = decode_image(raw)
    return pixels.transpose(1, 2, 0), warned


def as_rgb(array):
    array = np.atleast_3d(array)
    return array[..., :3] if array.shape[2] >= 3 else array[..., [0, 0, 0]]


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def noise(dtype, bands):
    if np.dtype(dtype).kind == "f":
        return RANDOM.normal(size=(20, 24, bands)).astype(dtype)
    limits = np.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max, (20, 24, bands), dtype)


def tiffs_of(array, extra):
    """The array in each way that a TIFF can lay it out."""
    bands = array.shape[2]
    colours = 3 if bands >= 3 and extra != "grey" else 1
    extras = ["unspecified" if extra == "grey" else extra] * (bands - colours)
    ways = itertools.product(["contig", "separate"], [None, "zlib"], "<>", [None, (16, 16)])
    for planar, compression, order, tile in ways:
        options = {"compression": compression, "byteorder": order, "tile": tile}
        if bands > 1:
            options |= {"planarconfig": planar, "extrasamples": extras}
        stored = array.transpose(2, 0, 1) if planar == "separate" else array
        photometric = "rgb" if colours == 3 else "minisblack"
        yield options, colours, tiff(stored.squeeze(), photometric=photometric, **options)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("bands", "extra"),
    [
        (1, "grey"),
        (3, "grey"),
        (3, "unspecified"),
        *itertools.product([2, 4, 5], ["unspecified", "unassalpha", "assocalpha"]),
    ],
)
def test_a_tiff_is_exact_or_refused(dtype, bands, extra):
    array = noise(dtype, bands)
    for options, colours, raw in tiffs_of(array, extra):
        try:
            pixels, warned = decode(raw)
        except (ValueError, OSError, IndexError):
            is_ordinary = (bands, dtype) in [(1, "u1"), (1, "u2"), (1, "i2"), (1, "f4")] or (
                bands in (3, 4) and colours == 3 and dtype in ("u1", "u2") and extra != "assocalpha"
            )
            assert not is_ordinary or options.get("planarconfig") == "separate", options
            continue
        assert np.array_equal(pixels, as_rgb(array[..., :colours])), options
        assert bool(warned) == (bands > colours), options


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_planes_of_8_bits_are_read(compression):
    raw = tiff(RGB.transpose(2, 0, 1), photometric="rgb", compression=compression)
    assert np.array_equal(decode(raw)[0], RGB)


@pytest.mark.parametrize(
    "raw",
    [
        tiff(noise("u2", 1)[..., 0], photometric="miniswhite"),
        tiff(noise("u2", 4), photometric="separated"),
        tiff(np.ones((2, 16, 16), "u1"), volumetric=True, tile=(1, 16, 16)),
        tiff(iter([np.ones((16, 16), "u1"), None]), shape=(32, 16), dtype="u1", tile=(16, 16)),
    ],
)
def test_tiffs_that_pillow_would_misread_are_refused(raw):
    with pytest.raises(ValueError, match="Pillow"):
        decode(raw)


@pytest.mark.parametrize("maximum", [15, 100, 255, 1023, 65535])
@pytest.mark.parametrize(("magic", "bands"), [("P2", 1), ("P3", 3), ("P5", 1), ("P6", 3)])
def test_netpbm_keeps_its_numbers(magic, bands, maximum):
    array = RANDOM.integers(0, maximum + 1, (4, 5, bands)).astype("u1" if maximum < 256 else ">u2")
    text = " ".join(map(str, array.flat)).encode()
    raw = f"{magic} 5 4 {maximum}\n".encode() + (text if magic < "P4" else array.tobytes())
    pixels, warned = decode(raw)
    assert (pixels.tolist(), pixels.dtype.name) == (as_rgb(array).tolist(), array.dtype.name)
    assert not warned
    with pytest.raises((ValueError, OSError)):
        decode(raw[:-9])
    if magic > "P4":
        assert "only the first" in decode(raw + raw)[1][0]


REFUSED_FIXTURES = (
    "1-9-uint16.jp2", "1-20-uint32.jp2", "3-16-uint16.jp2", "1-12-uint16.jpg",
    "1-10-uint16.avif", "3-10-uint16.avif", "3-12-uint16.avif",
)  # fmt: skip


@pytest.mark.parametrize("path", sorted((FIXTURES / "images").iterdir()), ids=lambda p: p.name)
def test_depths_that_pillow_cannot_write(path):
    """imagecodecs wrote these ramps without loss. A name is the bands, the bits and the dtype."""
    bands, bits, dtype = path.stem.split("-")
    ramp = (np.arange(20 * int(bands)).reshape(4, 5, -1) * 1237 + 3) % 2 ** int(bits)
    if path.name in REFUSED_FIXTURES:
        with pytest.raises(ValueError, match="Pillow"):
            decode(path.read_bytes())
        return
    pixels, warned = decode(path.read_bytes())
    expected = as_rgb(ramp - 2 ** (int(bits) - 1) * dtype.startswith("int"))
    assert (pixels.tolist(), pixels.dtype.name, warned) == (expected.tolist(), dtype, [])


@pytest.mark.parametrize("kind", ["tiff", "png", "gif", "webp"])
def test_the_first_frame_comes_with_a_warning(kind):
    first, second = Image.fromarray(RGB[..., 0]), Image.fromarray(RGB[..., 1])
    pixels, warned = decode(
        saved(first, kind, save_all=True, append_images=[second], lossless=True)
    )
    assert np.array_equal(pixels, as_rgb(RGB[..., 0]))
    assert ["only the first" in message for message in warned] == [True]
    assert not decode(saved(first, kind))[1]


def test_an_imagej_stack_with_one_header_is_warned_of():
    pixels, warned = decode(tiff(RGB.transpose(2, 0, 1), imagej=True, truncate=True))
    assert np.array_equal(pixels, as_rgb(RGB[..., 0]))
    assert "ImageJ" in warned[0]


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("alpha", [255, 254])
def test_alpha_is_warned_of_unless_it_is_solid(mode, alpha):
    image = Image.fromarray(RGB).convert(mode)
    image.putalpha(alpha)
    pixels, warned = decode(saved(image, "png"))
    assert np.array_equal(pixels, image.convert("RGB"))
    assert len(warned) == (alpha != 255)


@pytest.mark.parametrize(
    "kind", ["jpeg", "png", "tiff", "webp", "bmp", "gif", "ppm", "jpeg2000", "avif"]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_exact_or_refused(kind):
    raw = saved(RGB, kind)
    whole, refused = decode(raw)[0], 0
    for size in [*range(0, len(raw), 37), *range(len(raw) - 20, len(raw))]:
        try:
            pixels = decode(raw[:size])[0]
        except Exception:  # noqa: BLE001  (the Dataset makes a DecodeError of any)
            refused += 1
        else:
            assert np.array_equal(pixels, whole), size
    assert refused


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_padding_that_pillow_was_asked_for_is_warned_of(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    raw = saved(RGB, kind)
    assert not decode(raw)[1]
    assert "cut short" in decode(raw[:-100])[1][0]


def test_large_metadata_does_not_stop_a_png():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * (2 << 20), zip=True)
    chunk, plain = b"zTXta\0\0" + zlib.compress(bytes(2 << 20)), saved(RGB, "png")
    late = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    for raw in (
        saved(RGB, "png", icc_profile=bytes(2 << 20)),
        saved(RGB, "png", pnginfo=text),
        plain[:-12] + late + plain[-12:],
    ):
        assert np.array_equal(decode(raw)[0], RGB)
        assert np.array_equal(decode_image(raw, "pil")[0], RGB)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "avif", "tiff"])
def test_only_a_tiff_is_turned_by_its_orientation(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = decode(saved(RGB, kind))[0]
    expected = np.rot90(stored, -1) if kind == "tiff" else stored
    assert np.array_equal(decode(saved(RGB, kind, exif=exif))[0], expected)


def test_an_mds_image_that_lost_its_palette_gives_its_numbers(tmp_path):
    one_mds_value(tmp_path, "pil", struct.pack("<III", 2, 1, 1) + b"P\x03\x07")
    with pytest.warns(TdfsWarning, match="palette"):
        assert IndexedShardDataset(tmp_path)[0]["x"].tolist() == [[[3, 7]]] * 3


def test_a_dataset_warns_once_and_names_the_field(tmp_path):
    raw = tiff(noise("u1", 4), photometric="rgb", extrasamples=["unspecified"])
    dataset = IndexedShardDataset(write_tar(tmp_path / "a.tar", {"a.tif": raw, "b.tif": raw}))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        dataset[[0, 1]], dataset[0]
    assert [(w.category, "field 'tif'" in str(w.message)) for w in warned] == [(TdfsWarning, True)]


def test_a_pillow_image_is_not_silently_wrong_either(tmp_path):
    deep = noise("u2", 3)
    members = {
        "a.tif": tiff(deep, photometric="rgb"),
        "b.tif": tiff(deep.transpose(2, 0, 1), photometric="rgb"),
    }
    dataset = IndexedShardDataset(write_tar(tmp_path / "a.tar", members), decode="pil")
    with pytest.warns(TdfsWarning, match="only 8 bits"):
        assert np.array_equal(dataset[0]["tif"], deep >> 8)
    with pytest.raises(DecodeError, match=r"sample 'b'.*16-bit planes"):
        dataset[1]
