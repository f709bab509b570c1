"""Video and robots. torchcodec and lerobot are peers only where they are installed."""

import json
import os
import subprocess
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal
from benchmarks.reading import epoch
from benchmarks.workloads import Workloads, shuffled_batches

_CAMERAS = ("observation.images.top", "observation.images.wrist")
_LEROBOT_PYTHON = os.environ.get("LEROBOT_PYTHON")
_AS_LEROBOT = {"codec": "libsvtav1", "options": {"g": "2", "crf": "30", "preset": "12"}}


def _scene(count: int, height: int, width: int) -> np.ndarray:
    """A camera that pans over a photograph."""
    from PIL import Image
    from sklearn.datasets import load_sample_image

    photo = np.array(
        Image.fromarray(load_sample_image("china.jpg")).resize((2 * width, 2 * height))
    )
    corners = ((n % height, 2 * n % width) for n in range(count))
    return np.stack([photo[top : top + height, left : left + width] for top, left in corners])


def _write_lerobot(folder: Path, size: tuple[int, int], episodes: int, length: int) -> None:
    from tests.support import robots

    made = robots.episodes([length] * episodes, size=(16, 16))
    for episode in made:
        episode["camera"] = _scene(length, *size)
    robots.write_lerobot(folder / "shard", made, _CAMERAS, 10, **_AS_LEROBOT)


def lerobot(workloads: Workloads) -> Rows:
    for size, episodes, batches in (((96, 96), 40, 20), ((480, 640), 6, 2)):
        write = partial(_write_lerobot, size=size, episodes=workloads.sized(episodes), length=100)
        (folder,) = workloads.made(f"lerobot-{size[0]}-{workloads.sized(episodes)}", write)
        index = tdfs.build_index(folder, output=workloads.scratch("lerobot") / "index.sqlite")
        offsets = dict.fromkeys(_CAMERAS, (-1, 0)) | {"action": range(16)}
        slices = tdfs.IndexedShardDataset(index).episodes().slices(offsets)
        chosen = shuffled_batches(len(slices), 32)[:batches]
        peers = [Peer("`LeRobotDataset`", partial(_in_lerobot, folder, chosen), pairs=3)]
        work = f"LeRobot at {size[1]} x {size[0]}, 2 cameras, 2 frames and 16 actions, samples"
        yield Row(
            work, epoch(slices.__getitem__, chosen), peers * bool(_LEROBOT_PYTHON), 32 * len(chosen)
        )

    single = tdfs.IndexedShardDataset(index, fields=_CAMERAS[:1], as_dict=True)
    numbers = [number for batch in chosen for number in batch]

    def kept_open() -> Measure:
        theirs = _torchcodec(str(next(folder.rglob("*top/*/*.mp4"))))
        _require_alike(single[numbers[0]][_CAMERAS[0]], theirs[numbers[0]])
        return epoch(theirs.__getitem__, numbers)

    peers = _if_torchcodec(Peer("torchcodec, kept open", kept_open))
    yield Row(
        "Random AV1 frames of 640 x 480", epoch(single.__getitem__, numbers), peers, len(numbers)
    )


_LEROBOT_LOOP = """
import json, sys, time, torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

folder, batches, cameras = json.loads(sys.argv[1])
times = dict.fromkeys(cameras, [-0.1, 0]) | {"action": [n / 10 for n in range(16)]}
dataset = LeRobotDataset("local/robot", root=folder, delta_timestamps=times)
for _ in sys.stdin:
    start = time.perf_counter()
    for batch in batches:
        torch.utils.data.default_collate([dataset[n] for n in batch])
    print(time.perf_counter() - start, flush=True)
"""


def _in_lerobot(folder: Path, batches: list[list[int]]) -> Measure:
    """In an environment of its own. The process ends with this one, when its input does."""
    command = [
        str(_LEROBOT_PYTHON),
        "-I",
        "-c",
        _LEROBOT_LOOP,
        json.dumps([str(folder), batches, _CAMERAS]),
    ]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    peer: Any = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=offline
    )

    def measure() -> float:
        print(file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    return measure


def _torchcodec(source: str | bytes) -> Any:
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(source, seek_mode="approximate", num_ffmpeg_threads=1)


def _if_torchcodec(peer: Peer) -> list[Peer]:
    return [peer] if find_spec("torchcodec") else []


def _require_alike(ours: Any, theirs: Any) -> None:
    """Two builds of FFmpeg may round colours differently."""
    require_equal((ours.int() - theirs).abs().float().mean().item() < 2, True, "the frames")


def _write_clips(folder: Path, count: int) -> None:
    from tests.support.shards import write_tar
    from tests.support.videos import video_bytes

    clip = video_bytes(_scene(300, 256, 340), rate=30, options={"preset": "fast"})
    write_tar(folder / "shard.tar", {f"{number}.mp4": clip for number in range(count)})


def clips(workloads: Workloads) -> Rows:
    count = workloads.sized(40)
    shards = workloads.made(f"clips-{count}", partial(_write_clips, count=count))
    stored = tdfs.IndexedShardDataset(shards, as_dict=True)
    decoder = tdfs.VideoDecoder(16, fps=7.5, start=4)

    def opened_each_time() -> Measure:
        def read(number: int) -> Any:
            return _torchcodec(stored[number]["mp4"]).get_frames_at(list(range(120, 184, 4))).data

        _require_alike(decoder(stored[0]["mp4"]), read(0))
        return epoch(read, range(count))

    def ours(number: int) -> Any:
        """From bytes, since the Dataset would remember each clip's packets between runs."""
        return decoder(stored[number]["mp4"])

    peers = _if_torchcodec(Peer("torchcodec, opened for each", opened_each_time))
    yield Row(
        "16 frames of H.264 clips in a tar, each seen once", epoch(ours, range(count)), peers, count
    )


def robomimic(workloads: Workloads) -> Rows:
    import h5py

    from tests.support import robots

    def write(folder: Path) -> None:
        made = robots.episodes([100] * workloads.sized(100), size=(84, 84))
        robots.write_robomimic(folder / "shard.hdf5", made)

    (shard,) = workloads.made(f"robomimic-{workloads.sized(100)}", write)
    dataset = tdfs.IndexedShardDataset(shard)
    batches = shuffled_batches(len(dataset), 64)[:40]

    def by_name() -> Measure:
        def read(batch: list[int]) -> list[np.ndarray]:
            places = [divmod(number, 100) for number in batch]
            names = "actions", "obs/state", "obs/camera"
            return [np.stack([file[f"data/demo_{d}/{n}"][row] for d, row in places]) for n in names]

        file = h5py.File(shard)
        ours = dataset[batches[0]]["obs", "camera"].numpy()
        require_equal(ours.tobytes(), read(batches[0])[2].tobytes(), "the images")
        return epoch(read, batches)

    work = "robomimic steps with an 84 x 84 camera"
    yield Row(
        work,
        epoch(dataset.__getitem__, batches),
        [Peer("h5py, by name", by_name)],
        64 * len(batches),
    )
