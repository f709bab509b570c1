"""Parquet and Arrow as Hugging Face's `datasets` writes them, in every part of tdfs."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from PIL import Image

from tdfs import (
    ImageDecoder,
    IndexedShardDataset,
    QueryError,
    SourceError,
    build_index,
)
from tests.support.compare import in_tree
from tests.support.shards import image_bytes, numbered_tar
from tests.support.tables import photos, read, write_arrow
from tests.support.tools import tdfs

PIXELS = np.random.default_rng(0).integers(256, size=(6, 48, 40, 3), dtype="u1")
IMAGES = [image_bytes(pixels, "jpeg" if n % 2 else "png") for n, pixels in enumerate(PIXELS)]
CLASSES = ["cat", "dog", "émeu"]


def tone(n):
    soundfile.write(file := io.BytesIO(), np.full(80 + n, 0.5), 8000, format="wav")
    return file.getvalue()


def write_with_features(path, columns, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path)


@pytest.fixture(scope="module", params=["to_parquet", "save_to_disk"])
def saved(request, tmp_path_factory):
    import datasets

    dataset = datasets.Dataset.from_dict(
        {
            "id": [f"n{n}" for n in range(6)],
            "image": [{"bytes": data, "path": None} for data in IMAGES],
            "voice": [{"bytes": tone(n), "path": "a.wav"} for n in range(6)],
            "label": [n % 3 for n in range(6)],
            "grid": [[[n, 1], [2, 3]] for n in range(6)],
        }
    )
    dataset = dataset.cast_column("image", datasets.Image()).cast_column("voice", datasets.Audio())
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=CLASSES))
    dataset = dataset.cast_column("grid", datasets.Array2D((2, 2), "int32"))
    folder = tmp_path_factory.mktemp("saved")
    if request.param == "to_parquet":
        dataset.to_parquet(folder / "train-00000-of-00001.parquet", batch_size=4)
    else:
        dataset.save_to_disk(folder)
    return folder


@pytest.mark.slow
def test_images_sounds_and_classes(saved):
    dataset = IndexedShardDataset(saved, decode={"wav": "audio"}).padded(voice=0.0)
    batch = dataset[:]
    expected = [np.array(Image.open(io.BytesIO(data))) for data in IMAGES]
    assert np.array_equal(batch["image"].permute(0, 2, 3, 1), expected)
    assert (batch["voice_length"].tolist(), batch["voice_rate"][0]) == (list(range(80, 86)), 8000)
    assert [dataset.classes[label] for label in batch["label"]] == CLASSES * 2
    assert (batch["grid"].dtype, batch["grid"][5].tolist()) == (torch.int32, [[5, 1], [2, 3]])
    assert IndexedShardDataset(saved, decode=False)[3]["image"] == IMAGES[3]


def test_values_as_files(saved):
    files = in_tree(saved, "0", view="samples")
    assert (files["0/image.png"], files["1/image.jpg"]) == (IMAGES[0], IMAGES[1])
    assert (files["2/voice.wav"], files["2/label.txt"], files["2/id.txt"]) == (
        tone(2),
        b"2\n",
        b"n2",
    )


@pytest.mark.slow
def test_columns_and_keys(saved, tmp_path):
    columns = {
        "y": "label",
        "width": "image.width",
        "seconds": "voice.duration",
        "n": "grid.length",
    }
    index = build_index(saved, output=tmp_path / "index", columns=columns, key_field="id")
    dataset = IndexedShardDataset(index, fields=["label"])
    assert dataset.where("y = 1 AND width = 40 AND seconds > 0.01 AND n = 2")[:]["__key__"] == [
        "n1",
        "n4",
    ]


@pytest.mark.slow
def test_pack_copies_the_files(saved, tmp_path):
    tdfs("pack", saved, tmp_path / "out.tar")
    with tarfile.open(tmp_path / "out.tar") as archive:
        images = [archive.extractfile(m).read() for m in archive if ".image." in m.name]
    assert images == IMAGES


def test_an_image_that_is_elsewhere_is_its_path(folder):
    rows = [{"bytes": IMAGES[0], "path": "a"}, {"bytes": None, "path": "b.png"}, None]
    write_with_features(folder / "a.parquet", {"image": rows}, {"image": {"_type": "Image"}})
    found = list(IndexedShardDataset(folder, as_dict=True))
    assert (found[0]["image"].shape, found[1:]) == ((3, 48, 40), [{"image": "b.png"}, {}])
    assert "given as paths: 1" in tdfs("info", folder).out


@pytest.mark.parametrize(
    "feature", [{"_type": "List", "feature": {"_type": "Image"}}, [{"_type": "Image"}]]
)
def test_lists_of_images(folder, tmp_path, feature):
    files = [{"bytes": data, "path": None} for data in IMAGES[:2]]
    elsewhere = [{"bytes": None, "path": "a.png"}]
    write_with_features(folder / "a.parquet", {"pages": [files, [], elsewhere]}, {"pages": feature})
    first, second, third = (sample["pages"] for sample in IndexedShardDataset(folder, as_dict=True))
    assert np.array_equal(first[0].permute(1, 2, 0), PIXELS[0])
    assert (len(first), second, third) == (2, [], ["a.png"])
    assert IndexedShardDataset(folder, decode=False)[0]["pages"] == IMAGES[:2]
    resized = IndexedShardDataset(folder, decode={"pages": ImageDecoder(8)})[0]["pages"]
    assert [image.shape for image in resized] == [(3, 8, 8)] * 2
    assert in_tree(folder, "a.parquet/0") == {"pages.0.png": IMAGES[0], "pages.1.jpg": IMAGES[1]}


def test_a_column_of_keys_is_pointed_out(folder):
    pq.write_table(pa.table({"__key__": ["p", "q"], "n": [1, 2]}), folder / "a.parquet")
    with pytest.raises(KeyError, match="--key-field __key__"):
        IndexedShardDataset(folder).get("q")
    assert IndexedShardDataset(build_index(folder, key_field="__key__")).get("q")["n"] == 2


def test_classes_that_are_not_clear_are_an_error(folder):
    features = {name: {"_type": "ClassLabel", "names": [name]} for name in ("fine", "coarse")}
    write_with_features(folder / "a.parquet", {"fine": [0], "coarse": [0]}, features)
    with pytest.raises(QueryError, match="coarse, fine each have classes"):
        _ = IndexedShardDataset(folder).classes
    assert IndexedShardDataset(folder, fields=["fine"]).classes == ["fine"]


def test_episodes_of_a_robot(folder):
    for number, steps in enumerate([range(5), range(5, 9)]):
        table = {
            "episode_index": [n // 3 for n in steps],
            "observation.state": [[n, 0.5] for n in steps],
        }
        pq.write_table(pa.table(table), folder / f"{number}.parquet")
    episodes = IndexedShardDataset(folder, nested=True).episodes()
    assert episodes.lengths.tolist() == [3, 3, 3]
    assert episodes.slices(2)[3]["observation", "state"][:, 0].tolist() == [4, 5]


@pytest.mark.slow
def test_a_public_robot_dataset(public_data, tmp_path):
    table = read(shard := public_data / "lerobot/pusht_image/data-00000-of-00001.arrow")
    dataset = IndexedShardDataset(build_index(shard.parent, output=tmp_path / "index"))
    episodes = dataset.episodes()
    assert episodes.lengths.tolist() == np.bincount(table["episode_index"]).tolist()
    assert episodes[0]["action"].tolist() == table["action"].to_pylist()[: episodes.lengths[0]]
    image = Image.open(io.BytesIO(table["observation.image"][2]["bytes"].as_py()))
    assert np.array_equal(dataset[2]["observation.image"].permute(1, 2, 0), image)


def shard_names(source):
    return sorted(name for name in in_tree(source) if name.count("/") == 0)


@pytest.mark.parametrize("spelling", ["", "/*", "/a.{tar,parquet}", "list"])
def test_beside_a_tar_they_are_no_shards(folder, spelling):
    numbered_tar(folder / "a.tar", range(2))
    pq.write_table(photos(3, size=9), folder / "a.parquet")
    write_arrow(folder / "unnamed", photos(3, size=9))
    source = sorted(folder.iterdir()) if spelling == "list" else f"{folder}{spelling}"
    assert shard_names(source) == ["a.tar"]


def test_alone_they_are_shards_but_for_bookkeeping(folder):
    for name in ("a.parquet", "part-0", "_metadata"):
        pq.write_table(photos(1, size=9), folder / name)
    for name in ("b.arrow", "cache-5f3a.arrow", "tmp2bz0ov_q"):
        write_arrow(folder / name, photos(1, size=9))
    assert shard_names(folder) == ["a.parquet", "b.arrow", "part-0"]


def test_an_attached_table_is_no_shard(folder):
    pq.write_table(photos(3, size=9), folder / "a.parquet")
    pq.write_table(
        pa.table({"id": ["0002", "0000", "0001"], "score": [3, 1, 2]}), folder / "scores.parquet"
    )
    index = build_index(folder, key_field="id").attach(folder / "scores.parquet", on="id")
    assert (shard_names(index), shard_names(folder)) == (["a.parquet"], ["a.parquet"])
    assert IndexedShardDataset(folder).column("score").tolist() == [1, 2, 3]
    tdfs("verify", folder)
    (folder / "a.parquet").unlink()
    with pytest.raises(SourceError, match="no shards are left"):
        build_index(folder)


def test_shards_may_be_attached_to_themselves(folder):
    pq.write_table(photos(3, size=9).drop_columns("photo"), folder / "a.parquet")
    build_index(folder, key_field="id").attach(folder / "*.parquet", on="id")
    assert len(IndexedShardDataset(folder).where("label > 0")) == 2
