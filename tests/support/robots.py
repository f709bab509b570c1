"""Robot demonstrations in the layouts that they are published in.

An episode is a dict of arrays with a row for each step: `state`, `action` and `camera`.
"""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

from tests.support import tfrecords
from tests.support.videos import picture, video_bytes


def episodes(lengths, first=0, size=(32, 48)):
    """A step's state spells its number."""
    steps = np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])
    return [
        {
            "state": np.float32(own[:, None] + np.arange(3) / 4),
            "action": np.float32(np.stack([own, -own], 1)),
            "camera": np.stack([picture(step, size) for step in own]),
        }
        for own in steps
    ]


def joined(episodes, name):
    return np.concatenate([episode[name] for episode in episodes])


def image_file(pixels, kind="png"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def write_robomimic(path, episodes, masks=None, **storage):
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["num_samples"], demo["states"] = len(episode["action"]), np.zeros(0)
            demo["actions"], demo["obs/state"] = episode["action"], episode["state"]
            demo.create_dataset("obs/camera", data=episode["camera"], **storage)
        for name, numbers in (masks or {}).items():
            file[f"mask/{name}"] = np.array([f"demo_{n}" for n in numbers], "S")
    return path


def write_replay_buffer(path, episodes, version=2, chunk=7):
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else path
    root = zarr.open_group(store, mode="w", zarr_format=version)
    for name in episodes[0]:
        data = joined(episodes, name)
        root.create_array(f"data/{name}", data=data, chunks=(chunk, *data.shape[1:]))
    root.create_array("meta/episode_ends", data=np.cumsum([len(e["action"]) for e in episodes]))
    root.store.close()
    return path


def tensor(dtype, *shape, encoding="none"):
    dimensions = {"dimensions": list(map(str, shape))} if shape else {}
    return {"tensor": {"shape": dimensions, "dtype": dtype, "encoding": encoding}}


def write_features(folder, step, **others):
    steps = {"sequence": {"feature": {"featuresDict": {"features": step}}, "length": "-1"}}
    top = {"featuresDict": {"features": {"steps": steps, **others}}}
    (folder / "features.json").write_text(json.dumps(top))


def write_rlds(folder, episodes):
    folder.mkdir(exist_ok=True)
    image = {"image": {"shape": {"dimensions": ["32", "48", "3"]}, "dtype": "uint8"}}
    seen = {"featuresDict": {"features": {"camera": image, "state": tensor("float32", 3)}}}
    write_features(folder, {"action": tensor("float32", 2), "observation": seen})
    records = [
        tfrecords.example(
            {
                "steps/action": episode["action"].ravel().tolist(),
                "steps/observation/state": episode["state"].ravel().tolist(),
                "steps/observation/camera": list(map(image_file, episode["camera"])),
            }
        )
        for episode in episodes
    ]
    return tfrecords.write_records(folder / "robot.tfrecord-00000-of-00001", records)


def write_lerobot(folder, episodes, cameras=("observation.images.top",), rate=8, **encoding):
    """As version 3.0, with one file of each kind."""
    lengths = np.array([len(episode["action"]) for episode in episodes])
    frames = np.concatenate(list(map(np.arange, lengths)))
    columns = {
        "observation.state": pa.array(list(joined(episodes, "state"))),
        "action": pa.array(list(joined(episodes, "action"))),
        "timestamp": np.float32(frames / rate),
        "frame_index": frames,
        "episode_index": np.arange(len(lengths)).repeat(lengths),
        "index": np.arange(len(frames)),
        "task_index": 0 * frames,
    }
    about = {"episode_index": np.arange(len(lengths)), "length": lengths}
    about |= {
        "dataset_from_index": lengths.cumsum() - lengths,
        "dataset_to_index": lengths.cumsum(),
    }
    about |= {"data/chunk_index": 0 * lengths, "data/file_index": 0 * lengths}
    files = {
        "data/chunk-000/file-000.parquet": columns,
        "meta/episodes/chunk-000/file-000.parquet": about,
        "meta/tasks.parquet": {"task_index": [0], "task": ["push the block"]},
    }
    pictures = joined(episodes, "camera")
    for camera in cameras:
        about |= {f"videos/{camera}/{name}_index": 0 * lengths for name in ("chunk", "file")}
        about[f"videos/{camera}/from_timestamp"] = (lengths.cumsum() - lengths) / rate
        files[f"videos/{camera}/chunk-000/file-000.mp4"] = video_bytes(
            pictures, rate=rate, **encoding
        )
    features = {name: {"dtype": "video", "shape": pictures.shape[1:]} for name in cameras}
    for name, values in columns.items():
        first = np.asarray(values[0].values if isinstance(values, pa.Array) else values[:1])
        features[name] = {"dtype": first.dtype.name, "shape": first.shape}
    info = {
        "codebase_version": "v3.0",
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "fps": rate,
        "total_episodes": len(lengths),
        "total_frames": len(frames),
        "features": features,
    }
    for name, content in (files | {"meta/info.json": json.dumps(info).encode()}).items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            pq.write_table(pa.table(content), path)
    return folder
