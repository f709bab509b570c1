"""What indexing suggests for a published layout is one thing, and it works."""

import shlex
import warnings

import pytest

from tdfs import Index, IndexedShardDataset, TdfsWarning, build_index
from tests.support.shards import write_tar, write_zip

CITY = "{0}/train/ulm/ulm_{{:06}}_000019_{0}{1}"
LAYOUTS = {
    "ending": {"png": "images/ped{}.png", "mask.png": "masks/ped{}_mask.png"},
    "one folder": {"tif": "d/{}.tif", "mask.tif": "d/{}_mask.tif"},
    "penn-fudan": {
        "txt": "PennFudanPed/Annotation/FudanPed{:05}.txt",
        "mask.png": "PennFudanPed/PedMasks/FudanPed{:05}_mask.png",
        "png": "PennFudanPed/PNGImages/FudanPed{:05}.png",
    },
    "cityscapes": {
        "leftimg8bit.png": CITY.format("leftImg8bit", ".png"),
        "gtfine_color.png": CITY.format("gtFine", "_color.png"),
        "gtfine_labelids.png": CITY.format("gtFine", "_labelIds.png"),
        "gtfine_polygons.json": CITY.format("gtFine", "_polygons.json"),
    },
    "shared ending": {"images.png": "images/{}_left.png", "masks.png": "masks/{}_left.png"},
    "told apart by folder": {
        "images.png": "images/{}.png",
        "labels.png": "labels/{}.png",
        "masks._m.png": "masks/{}_m.png",
    },
    "roboflow": {
        "images.jpg": "train/images/{0}_jpg.rf.{0}ab.jpg",
        "labels.txt": "train/labels/{0}_jpg.rf.{0}ab.txt",
    },
    "roboflow with augmented copies": {
        "images.jpg": "train/images/{1}_jpg.rf.{0}ab.jpg",
        "labels.txt": "train/labels/{1}_jpg.rf.{0}ab.txt",
    },
}


def only_hint(source):
    with pytest.warns(TdfsWarning) as caught:
        Index(source)
    (hint,) = caught
    return str(hint.message)


@pytest.mark.parametrize("count", [20, 200])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_one_suggested_pattern_pairs_the_files(folder, layout, count):
    forms = LAYOUTS[layout]
    files = {form.format(n, n // 3): b"%d" % n for form in forms.values() for n in range(count)}
    write_zip(folder / "a.zip", files)
    (pattern,) = shlex.split(only_hint(folder).partition("--key ")[2])
    with warnings.catch_warnings(action="error"):
        samples = build_index(folder, key=pattern).read(slice(None))
    assert samples == [dict.fromkeys(forms, b"%d" % n) for n in range(count)]


def write_series(folder, series, key="{shard}-{n}"):
    for name, fields in series.items():
        for shard in range(2):
            keys = [key.format(shard=shard, n=n) for n in range(3)]
            members = {f"{key}.{field}": b"1" for key in keys for field in fields}
            write_tar(folder / name.format(shard), members)


@pytest.mark.parametrize(
    ("series", "fields"),
    [
        (
            {"features.{}.tar": ["bin", "json"], "recording.{}.tar": ["flac", "json"]},
            {"bin", "json", "recording_flac", "recording_json"},
        ),
        ({"cc/{}.tar": ["txt"], "latents/{}.tar": ["bin"]}, {"txt", "bin"}),
        ({"{}.tar": ["txt"], "{}_latents.tar": ["bin"]}, {"txt", "bin"}),
    ],
)
def test_the_suggested_join_pairs_parallel_shards(folder, series, fields):
    write_series(folder, series)
    call = only_hint(folder).partition("by itself: ")[2]
    joined = eval(call, {"IndexedShardDataset": IndexedShardDataset})
    assert len(joined) == 6
    assert set(joined[5].keys()) == {"__key__", *fields}


@pytest.mark.parametrize(
    ("series", "key"),
    [
        ({"train-{}.tar": ["txt", "cls"], "test-{}.tar": ["txt"]}, "{shard}-{n}"),
        ({"a-{}.tar": ["txt"], "b-{}.tar": ["bin"]}, "{n}"),
    ],
)
def test_no_join_is_suggested_for_keys_that_only_start_again(folder, series, key):
    write_series(folder, series, key)
    with warnings.catch_warnings(action="error"):
        assert len(Index(folder)) == 12
