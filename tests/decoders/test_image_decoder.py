"""`ImageDecoder` gives Pillow's pixels, and refuses what the default decoder refuses."""

import gzip
import io
import pickle
import random
import struct
import warnings

import numpy as np
import pytest
import simplejpeg
import tifffile
import torch
from PIL import Image, ImageFile, ImageOps

from tdfs import (
    DecodeError,
    ImageDecoder,
    IndexedShardDataset,
    TdfsWarning,
    build_index,
    make_loader,
)
from tdfs.decoding.image_decoder import random_box
from tests.support.decoding import decode_image
from tests.support.photos import distance, photo, ruler, saved
from tests.support.shards import one_mds_value, write_tar
from tests.support.tools import FIXTURES

MODES = {
    "PNG": "1 L LA P RGB RGBA",
    "JPEG": "L RGB CMYK",
    "TIFF": "1 L LA P RGB RGBA CMYK YCbCr",
    "PPM": "1 L RGB",
    "BMP": "1 L P RGB",
    "WEBP": "RGB RGBA",
    "JPEG2000": "L RGB RGBA",
    "GIF": "L P",
    "AVIF": "RGB RGBA",
    "MPO": "RGB",
}
JPEG_KINDS = [
    {"quality": 75},
    {"quality": 95, "subsampling": 0},
    {"quality": 60, "subsampling": 1, "optimize": True},
    {"quality": 85, "progressive": True},
    {"quality": 85, "restart_marker_rows": 1},
    {"quality": 85, "keep_rgb": True},
]


def opened(raw):
    return Image.open(io.BytesIO(raw))


def central_box(image, size):
    width = min(image.width, round(image.height * size[1] / size[0]))
    height = min(image.height, round(image.width * size[0] / size[1]))
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return left, top, left + width, top + height


@pytest.fixture
def decodes(monkeypatch):
    """The shape of each array that the fast decoder has made."""
    shapes, decode = [], simplejpeg.decode_jpeg

    def recording(*args, **options):
        pixels = decode(*args, **options)
        shapes.append(pixels.shape[:2])
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", recording)
    return shapes


@pytest.mark.parametrize("options", JPEG_KINDS, ids=str)
@pytest.mark.parametrize("shape", [(500, 375), (333, 517), (803, 601), (50, 7), (1, 1)], ids=str)
def test_a_photo_is_within_3_of_pillow(options, shape, decodes):
    raw = saved(photo(*shape, left=60, top=150), **options)  # its busiest part
    image = opened(raw)
    assert distance(ImageDecoder()(raw), image) < 0.01
    for size in [(224, 224), (125, 166), (96, 64), (31, 41), (20, 200)]:
        assert distance(ImageDecoder(size)(raw), image, size) < 3
        if min(shape) > 7:
            centre = ImageDecoder(size, crop="center")(raw)
            assert distance(centre, image, size, central_box(image, size)) < 3
    assert decodes


@pytest.mark.slow
@pytest.mark.parametrize("options", JPEG_KINDS[:4], ids=str)
@pytest.mark.parametrize("which", [0, 1])
def test_a_random_crop_of_a_jpeg_is_that_of_its_decoded_pixels(options, which):
    raw = saved(photo(803, 601, which), **options)
    lossless = saved(opened(raw), "bmp")
    for seed in range(24):
        decoder, crops = ImageDecoder([112, 64, 32][seed % 3], crop="random", flip=True), []
        for file in (raw, lossless):
            torch.manual_seed(seed)
            crops.append(decoder(file).float())
        assert (crops[0] - crops[1]).abs().mean() < 3


@pytest.mark.parametrize("quality", [30, 50, 75, 95])
@pytest.mark.parametrize("subsampling", [0, 2])
def test_even_noise_is_within_3_of_pillow(quality, subsampling):
    noise = np.random.default_rng(0).integers(0, 256, (288, 288, 3), np.uint8)
    raw = saved(noise, quality=quality, subsampling=subsampling)
    for side in (96, 80, 72, 64, 48, 32, 24):
        assert distance(ImageDecoder(side)(raw), opened(raw), (side, side)) < 3


def test_no_more_is_decoded_than_the_box_needs(decodes):
    raw = saved(photo(1600, 1200))
    ImageDecoder(200)(raw), ImageDecoder(100)(raw), ImageDecoder((200, 800), crop="center")(raw)
    assert decodes == [(300, 400), (150, 200), (816, 1600)]


def test_random_boxes_are_drawn_as_torchvision_draws_them():
    """Its rule, in NumPy: the first of ten tries that fits, at any place where it does."""
    generator = np.random.default_rng(0)
    area = generator.uniform(0.08, 1, 40_000) * 1200 * 1600
    aspect = np.exp(generator.uniform(np.log(3 / 4), np.log(4 / 3), 40_000))
    sides = np.stack([np.sqrt(area / aspect), np.sqrt(area * aspect)], 1)
    sides = sides[(sides <= (1200, 1600)).all(1)]
    expected = np.hstack([sides, generator.random(sides.shape) * ((1200, 1600) - sides)])
    chance = random.Random(0)
    boxes = [
        random_box((1200, 1600), (224, 224), (0.08, 1), (3 / 4, 4 / 3), chance) for _ in range(3000)
    ]
    assert all(0 <= r.start < r.stop <= 1200 and 0 <= c.start < c.stop <= 1600 for r, c in boxes)
    drawn = [(r.length, c.length, r.start, c.start) for r, c in boxes]
    quantiles = [np.quantile(each, [0.1, 0.5, 0.9], axis=0) for each in (drawn, expected)]
    assert np.abs(quantiles[0] - quantiles[1]).max() < 30


def test_a_box_that_never_fits_is_the_centre():
    raw = saved(photo(300, 9), "png")
    crop = ImageDecoder((9, 12), crop="random", scale=(0.5, 1))(raw)
    assert distance(crop, opened(raw), box=(144, 0, 156, 9)) == 0


def test_scale_and_ratio_shape_the_box():
    decoder = ImageDecoder((16, 64), crop="random", scale=(0.25, 0.25), ratio=(4, 4))
    crop = decoder(saved(ruler(), "png"))
    top = int(crop[1, 0, 0]) // 4
    assert np.array_equal(crop.permute(1, 2, 0), ruler()[top : top + 16])


def test_half_are_flipped():
    torch.manual_seed(0)
    raw = saved(ruler(), "png")
    results = [ImageDecoder(flip=True)(raw).permute(1, 2, 0) for _ in range(100)]
    flipped = sum(np.array_equal(result, ruler()[:, ::-1]) for result in results)
    assert 30 < flipped < 70
    assert sum(np.array_equal(result, ruler()) for result in results) == 100 - flipped


@pytest.mark.filterwarnings("ignore::tdfs.TdfsWarning")
@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, mode) for kind, modes in MODES.items() for mode in modes.split()],
)
def test_every_format_and_mode(kind, mode):
    raw = saved(photo(90, 70, 1, 250, 150).convert(mode), kind)
    assert distance(ImageDecoder()(raw), opened(raw)) < 0.01
    assert distance(ImageDecoder((20, 30))(raw), opened(raw), (20, 30)) < 3
    assert ImageDecoder(16, crop="random")(raw).dtype == torch.uint8


def test_deep_images_are_scaled_to_8_bits():
    colour = np.asarray(photo(40, 30, 1, 250, 150))
    grey, tiff = colour[..., :1].repeat(3, 2), io.BytesIO()
    tifffile.imwrite(tiff, colour.astype(np.uint16) * 257, photometric="rgb")
    deep_grey = colour[..., 0].astype(np.uint16) * 257
    files = [(saved(deep_grey, kind), grey) for kind in ("png", "tiff", "ppm", "jpeg2000")]
    files += [
        (tiff.getvalue(), colour),
        (b"P5 40 30 1020\n" + (deep_grey // 257 * 4).astype(">u2").tobytes(), grey),
        (b"P6 40 30 510\n" + (colour.astype(np.uint16) * 2).astype(">u2").tobytes(), colour),
        (b"P5 40 30 15\n" + (colour[..., 0] // 17).tobytes(), grey // 17 * 17),
    ]
    for raw, expected in files:
        assert distance(ImageDecoder()(raw), Image.fromarray(expected)) < 0.6


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_numbers_with_no_white_are_refused(dtype):
    with pytest.raises(ValueError, match=f"{dtype} does not say what white is"):
        ImageDecoder()(saved(np.array([[0, 0.4, 1]], dtype), "tiff"))


def test_what_is_left_out_is_warned_of(monkeypatch):
    image = photo(80, 60)
    with pytest.warns(TdfsWarning, match="only the first"):
        ImageDecoder(8)(saved(image, "mpo", save_all=True, append_images=[image]))
    with pytest.warns(TdfsWarning, match="alpha"):
        ImageDecoder(8)(saved(Image.new("RGBA", (9, 9)), "png"))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.warns(TdfsWarning, match="cut short"):
        ImageDecoder((2, 20), crop="center")(saved(image)[:-20])


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff"])
def test_exif_turns_an_image_only_when_asked(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    raw = saved(photo(161, 120, left=60, top=150), kind, exif=exif)
    upright, size = ImageOps.exif_transpose(opened(raw)), (12, 30)
    assert distance(ImageDecoder(exif=True)(raw), upright) < 0.01
    centre = ImageDecoder(size, crop="center", exif=True)(raw)
    assert distance(centre, upright, size, central_box(upright, size)) < 3
    assert distance(ImageDecoder()(raw), opened(raw)) < 0.01
    crops = []
    for file in (raw, saved(upright, "bmp")):
        torch.manual_seed(orientation)
        crops.append(ImageDecoder(size, crop="random", flip=True, exif=True)(file).float())
    assert (crops[0] - crops[1]).abs().mean() < 3


def test_broken_exif_loses_no_image():
    raw = saved(ruler(), "png", exif=b"Exif\0\0nonsense")
    with pytest.warns(TdfsWarning, match="EXIF"):
        assert distance(ImageDecoder(exif=True)(raw), Image.fromarray(ruler())) == 0


def outcome(decode, raw):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            decode(raw)
        except Exception as error:  # noqa: BLE001  (the Dataset makes a DecodeError of any)
            return type(error), str(error)
    return None


def damaged(raw, chance, trials):
    yield from (raw[:size] for size in [*range(0, len(raw), 97), *range(len(raw) - 6, len(raw))])
    for _ in range(trials):
        changed = bytearray(raw)
        for _ in range(chance.choice([1, 1, 2, 3])):
            at = chance.randrange(min(len(raw), chance.choice([700, len(raw)])))
            noise = chance.choice(
                [b"", b"\0", b"\xff", b"\xff" + chance.randbytes(1), chance.randbytes(1)]
            )
            changed[at : at + chance.choice([len(noise), len(noise), 1, 40])] = noise
        yield bytes(changed)


@pytest.mark.slow
@pytest.mark.parametrize("options", JPEG_KINDS, ids=str)
def test_a_damaged_jpeg_fails_exactly_when_it_does_by_default(options, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    outcomes = []
    for raw in damaged(saved(photo(72, 96, 1, 250, 150), **options), random.Random(0), 300):
        outcomes.append(outcome(decode_image, raw))
        for decoder in (ImageDecoder(12), ImageDecoder((2, 36), crop="center")):
            assert outcome(decoder, raw) == outcomes[-1]
    assert 20 < outcomes.count(None) < len(outcomes) - 20


@pytest.mark.parametrize("path", sorted((FIXTURES / "images").iterdir()), ids=lambda p: p.name)
def test_rare_depths_are_read_or_refused_as_by_default(path):
    raw = path.read_bytes()
    assert outcome(ImageDecoder(4), raw) == outcome(decode_image, raw)


@pytest.mark.parametrize(
    "bad",
    [
        b"",
        b"text",
        b"version https://git-lfs.github.com/spec/v1\n",
        saved(ruler())[:-40],
        saved(ruler(), progressive=True)[:-40],
        saved(ruler(), "png")[:-40],
    ],
)
def test_a_dataset_raises_the_same_decode_error(bad, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.jpg": saved(ruler()), "b.jpg": bad})
    errors = set()
    for decode in (True, {"jpg": ImageDecoder((1, 16), crop="center")}):
        for index in (1, [0, 1]):
            with pytest.raises(DecodeError) as raised:
                IndexedShardDataset(shard, decode=decode)[index]
            errors.add((str(raised.value), raised.value.key, raised.value.field))
    assert [error[1:] for error in errors] == [("b", "jpg")]


@pytest.mark.parametrize("as_dict", [False, True])
def test_images_of_any_size_make_one_dense_batch(as_dict, tmp_path):
    files = [
        saved(photo(90, 60)),
        saved(photo(40, 70, 1), "png"),
        saved(photo(64, 64).convert("L")),
    ]
    shard = write_tar(tmp_path / "a.tar", {f"{n}.jpg": raw for n, raw in enumerate(files)})
    dataset = IndexedShardDataset(shard, decode={"jpg": ImageDecoder((24, 32))}, as_dict=as_dict)
    batch = pickle.loads(pickle.dumps(dataset))[[0, 1, 2]]["jpg"]
    assert (batch.shape, batch.dtype, batch.is_contiguous()) == ((3, 3, 24, 32), torch.uint8, True)
    for number, raw in enumerate(files):
        assert torch.equal(dataset[number]["jpg"], batch[number])
        assert distance(batch[number], opened(raw), (24, 32)) < 3
    whole = IndexedShardDataset(shard, decode={"jpg": ImageDecoder()}, as_dict=as_dict)
    assert [sample["jpg"].shape[1] for sample in whole] == [60, 70, 64]


def test_the_fields_of_a_sample_share_a_crop(tmp_path):
    raw = saved(ruler(), "png")
    members = {"a.png": raw, "a.mask.png.gz": gzip.compress(raw)}
    decode = {"png": ImageDecoder(16, crop="random", flip=True)}
    dataset = IndexedShardDataset(write_tar(tmp_path / "a.tar", members), decode=decode)
    samples = [dataset[0], dataset[0], *dataset[[0, 0]]]
    assert all(torch.equal(sample["png"], sample["mask.png.gz"]) for sample in samples)
    assert len({sample["png"].numpy().tobytes() for sample in samples}) == 4


def test_mds_pixels_and_lists(tmp_path):
    image = photo(40, 30)
    pixels = struct.pack("<III", 40, 30, 3) + b"RGB" + image.tobytes()
    png = saved(image, "png")
    listed = struct.pack("<IIII", 0, 2, len(png), len(png)) + png * 2

    def decoded(encoding, raw):
        folder = one_mds_value(tmp_path / encoding.strip("]").replace("[", "-"), encoding, raw)
        return IndexedShardDataset(folder, decode={"x": ImageDecoder(8)})[0]["x"]

    results = [decoded("pil", pixels), decoded("png", png), *decoded("list[png]", listed)]
    assert [distance(result, image, (8, 8)) < 1 for result in results] == [True] * 4


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in (0, 2.5, "224", (1, 2, 3), (4, -1), True)),
        {"crop": "random"},
        {"size": 8, "crop": "centre"},
        {"size": 8, "crop": "center", "scale": (0.5, 1)},
        *({"size": 8, "crop": "random", "scale": s} for s in (0.5, (1, 0.5), (2, 3), (0, 0))),
        {"size": 8, "crop": "random", "ratio": (0, 1)},
        {"flip": 0.5},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((ValueError, TypeError), match=list(options)[-1]):
        ImageDecoder(**options)


SIZES = [(32, 32), (24, 40), (40, 24)]
NEAREST = {(256, 320): 0, (256, 308): 0, (250, 330): 1, (90, 300): 1, (300, 200): 2, (64, 64): 0}


def test_an_image_gets_the_size_nearest_in_shape(tmp_path):
    files = [saved(photo(*shape[::-1]), "JPEG") for shape in NEAREST]
    tar = write_tar(tmp_path / "a.tar", {f"{n}.jpg": raw for n, raw in enumerate(files)})
    decoder = ImageDecoder(SIZES, crop="center")
    index = build_index(tar, columns={"width": "jpg.width", "height": "jpg.height"})
    dataset = IndexedShardDataset(index, decode={"jpg": decoder})
    buckets = decoder.buckets(dataset.column("width"), dataset.column("height"))
    assert buckets.tolist() == list(NEAREST.values())
    for raw, number, image in zip(files, buckets, dataset.to_tuple("jpg")[:][0], strict=True):
        size, whole = SIZES[number], opened(raw)
        expected = whole.crop(central_box(whole, size)).resize(size[::-1], Image.BILINEAR)
        assert distance(image, expected) < 3
    shapes = [b["jpg"].shape for b in make_loader(dataset, batch_size=8, bucket_by=buckets)]
    assert sorted(shapes) == [(1, 3, 40, 24), (2, 3, 24, 40), (3, 3, 32, 32)]
    assert decoder.buckets([np.nan, None, 0], [1, 1, 1]).tolist() == [-1] * 3


def test_two_sizes_of_one_shape_are_refused():
    with pytest.raises(ValueError, match="no two may share one"):
        ImageDecoder([(32, 32), (64, 64)])
