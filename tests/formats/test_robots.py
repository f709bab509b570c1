"""LeRobot, RLDS, HDF5 and Zarr. The fixtures of LeRobot are from its own writer and reader."""

import io
import json
import shutil
import zlib

import fsspec
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from PIL import Image

from tdfs import (
    DecodeError,
    ImageDecoder,
    IndexedShardDataset,
    QueryError,
    StaleShardError,
    TdfsError,
    build_index,
    make_loader,
)
from tests.support import robots, tfrecords
from tests.support.servers import FileServer
from tests.support.tools import FIXTURES, tdfs
from tests.support.videos import video_bytes

TOP, WRIST = "observation.images.top", "observation.images.wrist"
LENGTHS = [4, 1, 6, 3, 2, 2, 2, 2, 2, 2, 5]
EPISODES = robots.episodes(LENGTHS)


@pytest.fixture(params=["v2.1", "v3.0"])
def lerobot(request, tmp_path):
    copy = shutil.copytree(FIXTURES / "lerobot" / request.param, tmp_path / "robot")
    return copy, np.load(FIXTURES / "lerobot" / f"{request.param}.npz")


@pytest.mark.parametrize("is_remote", [False, True])
def test_lerobot_equals_its_own_reader(is_remote, lerobot):
    folder, expected = lerobot
    offsets = dict.fromkeys([TOP, WRIST, "observation.state"], (-1, 0)) | {"action": range(4)}
    with FileServer(folder) as server:
        dataset = IndexedShardDataset(f"{server.url}/" if is_remote else folder)
        order = np.random.default_rng(0).permutation(len(dataset))
        batch = dataset.episodes().slices(offsets)[order]
    assert sorted(batch.keys()) == sorted(expected)
    assert batch["task"] == expected["task"][order].tolist()
    for name in set(expected) - {"task"}:
        np.testing.assert_array_equal(batch[name], expected[name][order], name, strict=True)


def test_a_camera_is_an_image(lerobot):
    folder, expected = lerobot
    small = IndexedShardDataset(folder, decode={TOP: ImageDecoder(16, crop="center")})
    assert next(iter(make_loader(small, batch_size=5, threads=2)))[TOP].shape == (5, 3, 16, 16)
    png = fsspec.filesystem("tdfs", source=folder, view="samples").cat(f"0/9/{TOP}.png")
    assert np.array_equal(
        np.array(Image.open(io.BytesIO(png))).transpose(2, 0, 1), expected[TOP][9, 1]
    )


def test_a_partial_download_has_what_is_there(lerobot, tmp_path):
    folder, expected = lerobot
    video = sorted(path for path in folder.rglob("*.mp4") if TOP in str(path))[0]
    video.rename(tmp_path / "later.mp4")
    max(folder.glob("data/*/*.parquet")).unlink()
    dataset = IndexedShardDataset(folder)
    batch = dataset.having(TOP)[:]
    assert 0 < len(batch) < len(dataset) < len(expected[TOP])
    assert np.array_equal(batch[TOP], expected[TOP][batch["index"], 1])
    assert WRIST in dataset[0]
    (tmp_path / "later.mp4").rename(video)
    assert np.array_equal(IndexedShardDataset(folder)[0][TOP], expected[TOP][0, 1])


def test_a_frame_that_its_video_lacks_is_never_a_neighbour(folder):
    robots.write_lerobot(folder, robots.episodes([6]), rate=10)
    (video,) = folder.rglob("*.mp4")
    video.write_bytes(video_bytes(EPISODES[2]["camera"][:4], times=[0, 1, 3, 4]))
    dataset = IndexedShardDataset(folder)
    assert dataset[[0, 1, 3, 4]][TOP].shape == (4, 3, 32, 48)
    for number in (2, 5):
        with pytest.raises(
            DecodeError, match=rf"file-000\.mp4: it has no frame at 0\.{number}000 s"
        ):
            dataset[number]
    assert len(tdfs("verify", folder, "--decode", status=1).out.splitlines()) == 2
    tables = IndexedShardDataset(build_index(folder, format="parquet"))
    assert sorted(tables.fields) == sorted(pq.read_schema(next(folder.glob("data/*/*"))).names)


def test_published_rlds(public_data, tmp_path):
    index = build_index(public_data / "rlds", output=tmp_path / "i.sqlite")
    dataset = IndexedShardDataset(index, split="train", as_dict=True)
    (shard,) = (public_data / "rlds").glob("*train*")
    records = list(map(tfrecords.features_of, tfrecords.records_of(shard)))
    assert dataset.episodes().lengths.tolist() == [len(r["steps/reward"]) for r in records]
    episode, stored = dataset[3], records[3]
    assert episode["steps/action"].tolist() == np.reshape(stored["steps/action"], (-1, 7)).tolist()
    assert episode["steps/is_first"].tolist() == list(map(bool, stored["steps/is_first"]))
    assert episode["steps/observation/image_0"].shape == (len(stored["steps/reward"]), 3, 64, 64)
    assert episode["episode_metadata/file_path"] == stored["episode_metadata/file_path"][0].decode()
    again = dataset.episodes()[3]
    for name in (name for name in episode if name.startswith("steps/")):
        assert np.array_equal(again[name], episode[name]), name


def test_each_kind_of_rlds_feature(folder):
    depth, big = np.float32([[[0.5], [1e9]]]), [[-1, 2**40], [300, 0]]
    step = {
        "big": robots.tensor("int64", 2),
        "wide": robots.tensor("float64"),
        "short": robots.tensor("bfloat16"),
        "done": robots.tensor("bool"),
        "said": {"text": {}},
        "packed": robots.tensor("uint16", 2, encoding="zlib"),
        "depth": {"image": {"shape": {"dimensions": ["1", "2", "1"]}, "dtype": "float32"}},
        "points": robots.tensor("float32", -1, -1),
    }
    robots.write_features(folder, step, id=robots.tensor("int32"))
    stored = {
        "steps/big": np.ravel(big).tolist(),
        "steps/wide": [0.5, 1.5],
        "steps/short": [1.5, -3.0],
        "steps/done": [0, 1],
        "steps/said": ["é".encode(), b""],
        "steps/packed": [zlib.compress(np.uint16([n, 9]).tobytes()) for n in (1, 2)],
        "steps/depth": [robots.image_file(depth.view("uint8"))] * 2,
        "steps/points/value": [1.0, 2.0, 3.0],
        "id": [7],
    }
    shard = folder / "a.tfrecord-00000-of-00001"
    tfrecords.write_records(shard, [tfrecords.example(stored)])
    dataset = IndexedShardDataset(folder, as_dict=True)
    expected = {
        "steps/big": np.int64(big),
        "steps/wide": np.float64([0.5, 1.5]),
        "steps/done": np.array([False, True]),
        "steps/packed": np.uint16([[1, 9], [2, 9]]),
        "steps/depth": np.stack([depth, depth]),
    }
    for found in (dataset[0], dataset.steps()[:]):
        assert found["steps/said"] == ["é", ""]
        assert found["steps/short"].dtype == torch.bfloat16
        assert found["steps/short"].tolist() == [1.5, -3.0]
        for name, array in expected.items():
            np.testing.assert_array_equal(found[name], array, name, strict=True)
    assert dataset.steps()[1]["id"].dtype == torch.int32
    assert dataset[0]["steps/points/value"].tolist() == [1, 2, 3]
    tfrecords.write_records(shard, [tfrecords.example(stored | {"steps/big": [1, 2, 3]})])
    with pytest.raises(TdfsError, match=r"record 0 has 1\.5 steps"):
        build_index(folder)


def test_a_slice_of_rlds_decodes_only_its_own_images(folder):
    robots.write_rlds(folder, EPISODES)
    decoded, name = [], "steps/observation/camera"
    dataset = IndexedShardDataset(folder, decode={name: lambda png: decoded.append(png) or 0})
    dataset.episodes().slices({name: [-1, 0]})[8]
    assert decoded == list(map(robots.image_file, EPISODES[2]["camera"][2:4]))


WRITERS = {
    "rlds": (robots.write_rlds, "a", ["steps/observation/camera", "steps/action"]),
    "plain.hdf5": (robots.write_robomimic, "a.hdf5", [("obs", "camera"), "actions"]),
    "gzip.hdf5": (
        lambda *given: robots.write_robomimic(*given, compression="gzip"),
        "a.h5",
        [("obs", "camera"), "actions"],
    ),
    "v2.zarr": (robots.write_replay_buffer, "a.zarr", ["camera", "action"]),
    "v3.zarr": (
        lambda *given: robots.write_replay_buffer(*given, 3, 20),
        "a",
        ["camera", "action"],
    ),
    "zarr.zip": (robots.write_replay_buffer, "a.zarr.zip", ["camera", "action"]),
}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("is_remote", [False, True])
def test_declared_episodes_need_no_marks(kind, is_remote, folder):
    write, name, (camera, action) = WRITERS[kind]
    write(folder / name, EPISODES)
    with FileServer(folder) as server:
        url = f"{server.url}/"
        if kind == "v2.zarr":  # a web server's pages leave out its files that start with a dot
            fsspec.filesystem("memory").put(
                f"{folder}/", url := f"memory:/{folder}/", recursive=True
            )
        dataset = IndexedShardDataset(url if is_remote else folder, decode={camera: ImageDecoder()})
        assert dataset.episodes().lengths.tolist() == LENGTHS
        batch = dataset.episodes().slices({camera: [-1, 0], action: range(3)})[[10, 4, 1]]
    steps, pictures = np.array([[9, 10], [4, 4], [0, 1]]), robots.joined(EPISODES, "camera")
    assert np.array_equal(batch[camera], pictures[steps].transpose(0, 1, 4, 2, 3))
    assert batch[action][..., 0].tolist() == [[10, 10, 10], [4, 4, 4], [1, 2, 3]]
    if kind != "rlds":
        with pytest.raises(QueryError, match=r"episodes\(\)\.split"):
            dataset.split(a=0.5, b=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rlds", "plain.hdf5", "v2.zarr", "lerobot"])
def test_episodes_are_shown_and_packed(kind, folder, tmp_path):
    write, name, (_, action) = WRITERS.get(kind, (robots.write_lerobot, "a", (TOP, "action")))
    write(folder / name, EPISODES)
    page = IndexedShardDataset(folder).episodes()._repr_html_()
    assert "<img" in page
    tdfs("pack", folder, tmp_path / "packed" / "%d.tdz")
    packed = IndexedShardDataset(tmp_path / "packed").episodes()
    assert packed.lengths.tolist() == LENGTHS
    assert np.array_equal(packed[2][action], EPISODES[2]["action"])


def test_the_masks_of_robomimic_are_splits(folder):
    robots.write_robomimic(
        folder / "a.hdf5", EPISODES, {"train": [10, 2], "valid": [1], "best": [1]}
    )
    with pytest.raises(QueryError, match="train, valid"):
        IndexedShardDataset(folder)
    assert IndexedShardDataset(folder, split="train").episodes().lengths.tolist() == [6, 5]
    everything = IndexedShardDataset(folder, split="all")
    assert everything.column("split")[3:6].tolist() == [None, "valid", "train"]
    assert everything.where("split = 'valid'")[:]["actions"].tolist() == [[4, -4]]


def test_aloha_with_its_padded_jpegs(folder):
    for number, episode in enumerate(EPISODES[:3]):
        # OpenCV takes the array for BGR.
        jpegs = [
            robots.image_file(pixels[..., ::-1].copy(), "jpeg") for pixels in episode["camera"]
        ]
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs["compress"], file["compress_len"] = True, [list(map(len, jpegs))]
            file["action"], file["observations/qpos"] = episode["action"], episode["state"]
            padded = [np.frombuffer(jpeg.ljust(3000, b"\0"), "uint8") for jpeg in jpegs]
            file.create_dataset("observations/images/high", data=padded, chunks=(1, 3000))
    dataset = IndexedShardDataset(folder)
    assert dataset.fields == ["action", "observations/images/high", "observations/qpos"]
    assert dataset.episodes().lengths.tolist() == LENGTHS[:3]
    assert dataset[7]["observations", "images", "high"][:, 4, 4].tolist() == pytest.approx(
        [255, 0, 0], abs=9
    )


def test_plain_arrays_are_as_h5py_reads_them(folder):
    numbers = np.random.default_rng(0).normal(size=(300, 40))
    with h5py.File(folder / "a.h5", "w") as file:
        file["plain"], file["big/endian"], file["flag"] = (
            numbers,
            numbers.astype(">f4"),
            numbers[:, 0] > 0,
        )
        file.create_dataset(
            "shuffled", data=numbers, chunks=(250, 9), compression="lzf", shuffle=True
        )
        file.create_dataset("unwritten", (300,), "int8", fillvalue=5)
        file["name"], file["classes"] = [f"é{n}" for n in range(300)], ["cat", "dog"]
    batch = IndexedShardDataset(folder, as_dict=True)[rows := [0, 7, 249, 250, 299]]
    assert (batch["name"], "classes" in batch) == ([f"é{n}" for n in rows], False)
    with h5py.File(folder / "a.h5") as file:
        assert np.array_equal(batch["big"]["endian"], file["big/endian"][rows])
        for name in ("plain", "flag", "shuffled", "unwritten"):
            np.testing.assert_array_equal(batch[name], file[name][rows], strict=True)


def test_arrays_of_two_lengths_need_a_choice(folder):
    root = zarr.open_group(folder / "a.zarr", mode="w")
    root["x"], root["y"], root["held"] = np.ones((60, 4)), np.arange(60), np.zeros((20, 4))
    with pytest.raises(TdfsError, match=r"60 rows, but held has 20.*format_options"):
        build_index(folder)
    assert IndexedShardDataset(build_index(folder, format_options={"rows": "y"})).fields == [
        "x",
        "y",
    ]


def test_a_chunk_that_has_gone_is_not_the_fill_value(folder):
    robots.write_replay_buffer(folder / "a.zarr", EPISODES)
    dataset = IndexedShardDataset(folder)
    dataset[0]
    (folder / "a.zarr" / "data" / "action" / "1.0").unlink()
    with pytest.raises(StaleShardError, match="gone"):
        dataset[8]


def test_features_that_change_are_read_again(folder):
    robots.write_rlds(folder, EPISODES)
    assert IndexedShardDataset(folder)[0]["steps/action"].shape == (4, 2)
    described = json.loads((folder / "features.json").read_text())
    step = described["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    step["featuresDict"]["features"]["action"] = robots.tensor("float32", 1, 2)
    (folder / "features.json").write_text(json.dumps(described))
    assert IndexedShardDataset(folder)[0]["steps/action"].shape == (4, 1, 2)
