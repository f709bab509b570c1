"""`VideoDecoder` gives the frames of a plain decode, and reads only what they need."""

import io
import pickle
from functools import cache

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tdfs import (
    DecodeError,
    ImageDecoder,
    IndexedShardDataset,
    StaleShardError,
    VideoDecoder,
    build_index,
    make_loader,
)
from tests.support.servers import FileServer
from tests.support.shards import write_tar, write_zip
from tests.support.tools import tdfs
from tests.support.videos import frames_of, picture, video_bytes

PICTURES = [picture(number) for number in range(30)]
KINDS = {
    "open groups": {},
    "header first": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "edit list": {"times": range(-5, 25)},
    "variable rate": {"times": [n * n // 9 + n for n in range(30)]},
    "10 bits": {"pixel_format": "yuv420p10le"},
    "full range": {"pixel_format": "yuvj420p"},
    "mov": {"container": "mov"},
    "mkv": {"container": "matroska", "rate": 30},
    "hevc": {"codec": "libx265"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9"},
    "av1": {"codec": "libsvtav1"},
}


@cache
def video(kind="open groups"):
    return video_bytes(PICTURES, **KINDS[kind])


def assert_any_frame_is_right(data):
    expected = frames_of(data)
    assert np.array_equal(VideoDecoder()(data), expected)
    for count in (1, 2, 7, 40):
        chosen = np.linspace(0, len(expected) - 1, count).round().astype(int)
        assert np.array_equal(VideoDecoder(count)(data), expected[chosen])
    with av.open(io.BytesIO(data)) as container:
        times = [frame.time for frame in container.decode(video=0)]
    for number in range(min(len(times), 30)):
        one = VideoDecoder(1, fps=1, start=times[number] - times[0])(data)
        assert np.array_equal(one[0], expected[number]), number


@pytest.mark.parametrize("kind", KINDS)
def test_any_frame_is_that_of_a_plain_decode(kind):
    assert_any_frame_is_right(video(kind))


@pytest.mark.slow
def test_published_videos(public_data):
    for path in (public_data / "video").glob("*.m*"):
        with av.open(str(path)) as container:
            frames = [frame for frame in container.decode(video=0)]  # noqa: C416
        chosen = np.linspace(0, len(frames) - 1, 3).round().astype(int)
        for found, number in zip(VideoDecoder(3)(path.read_bytes()), chosen, strict=True):
            assert np.array_equal(found.permute(1, 2, 0), frames[number].to_ndarray(format="rgb24"))


@pytest.mark.parametrize("kind", ["full range", "10 bits", "av1"])
def test_colours_are_those_that_were_encoded(kind):
    difference = VideoDecoder(1)(video(kind))[0].permute(1, 2, 0).int().numpy() - PICTURES[0]
    assert np.abs(difference).mean() < 4


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_rotation_is_applied(degrees):
    data = video_bytes(PICTURES, rotation=degrees)
    expected = np.rot90(frames_of(data)[[0, -1]], degrees // 90, (2, 3))
    assert np.array_equal(VideoDecoder(2)(data), expected)


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"frames": 4, "fps": 5}, [11, 13, 15, 17]),
        ({"frames": 4, "fps": 20, "start": 0.1}, [1, 1, 2, 2]),
        ({"frames": 3, "fps": 2, "start": 2.2}, [22, 27, 29]),
        ({"frames": 5, "fps": 1}, [0, 10, 20, 29, 29]),
        ({"fps": 1}, [0, 10, 20]),
    ],
)
def test_frames_by_time(options, numbers):
    assert np.array_equal(VideoDecoder(**options)(video()), frames_of(video())[numbers])


def test_times_that_the_container_has_rounded():
    assert np.array_equal(VideoDecoder(30, fps=30, start=0)(video("mkv")), frames_of(video("mkv")))


def test_a_clip_has_one_crop_and_resumes(folder):
    write_tar(folder / "a.tar", {f"{n}.mp4": video() for n in range(8)})
    decoder = VideoDecoder(3, fps=10, start="random", size=24, crop="random", flip=True)
    dataset = pickle.loads(pickle.dumps(IndexedShardDataset(folder, decode={"mp4": decoder})))
    plain, threaded = (
        torch.cat([batch["mp4"] for batch in make_loader(dataset, batch_size=3, **options)])
        for options in ({}, {"threads": 3})
    )
    assert plain.shape == (8, 3, 3, 24, 24)
    assert torch.equal(plain, threaded)
    assert len(plain.unique(dim=0)) == 8

    still = video_bytes(PICTURES[:1] * 4, options={"qp": "0"})
    Image.fromarray(frames_of(still)[0].transpose(1, 2, 0)).save(png := io.BytesIO(), "png")
    write_tar(folder / "a.tar", {"k.mp4": still, "k.png": png.getvalue()})
    crop = {"size": 24, "crop": "random", "flip": True}
    sample = IndexedShardDataset(
        folder, decode={"mp4": VideoDecoder(**crop), "png": ImageDecoder(**crop)}
    )[0]
    assert (sample["mp4"] == sample["png"]).all()


def test_wherever_the_file_is(folder):
    write_zip(folder / "a.zip", {"k.webm": video("vp9")})
    pq.write_table(
        pa.table({"clip": [video()], "more": [[video(), video()]]}), folder / "a.parquet"
    )
    decode = dict.fromkeys(["webm", "clip", "more"], VideoDecoder())
    assert np.array_equal(
        IndexedShardDataset(folder / "a.zip", decode=decode)[0]["webm"], frames_of(video("vp9"))
    )
    row = IndexedShardDataset(folder / "a.parquet", decode=decode, as_dict=True)[0]
    assert all(np.array_equal(one, frames_of(video())) for one in (row["clip"], *row["more"]))
    assert IndexedShardDataset(folder / "a.zip")[0]["webm"] == video("vp9")


def test_columns(folder):
    write_tar(
        folder / "a.tar", {"a.mp4": video("edit list"), "b.mp4": video_bytes(PICTURES, rotation=90)}
    )
    names = ["duration", "fps", "frames", "width", "height"]
    dataset = IndexedShardDataset(build_index(folder, columns={n: f"mp4.{n}" for n in names}))
    assert [dataset.column(n).tolist() for n in names] == [
        [2.5, 3],
        [10, 10],
        [25, 30],
        [96, 64],
        [64, 96],
    ]


def test_a_frame_of_a_long_remote_video_takes_one_request(folder, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(600, 64, 96, 3), dtype="uint8")
    long = video_bytes(noise, options={"g": "10", "qp": "5", "preset": "ultrafast"})
    write_tar(folder / "a.tar", {"k.mp4": long})
    with FileServer(folder) as server:
        index = build_index(f"{server.url}/a.tar", output=tmp_path / "i.sqlite")
        sizes = []
        for number in (5, 205, 425):
            server.take_gets()
            decode = {"mp4": VideoDecoder(1, fps=1, start=number / 10)}
            found = IndexedShardDataset(index, decode=decode)[0]["mp4"][0]
            assert np.array_equal(found, frames_of(long)[number])
            sizes.append([get.size for get in server.take_gets()])
    assert sum(sizes[0]) < len(long) / 10
    assert all(len(own) == 1 and own[0] < len(long) / 40 for own in sizes[1:])


@pytest.mark.parametrize("kind", ["open groups", "header first", "vp9"])
def test_a_video_that_is_cut_short(kind, folder):
    write_tar(folder / "a.tar", {"a.mp4": video(kind)[:-300], "b.mp4": video(kind)})
    dataset = IndexedShardDataset(folder, decode={"mp4": VideoDecoder(1)})
    with pytest.raises(DecodeError, match=r"a\.tar.*'a'.*cut short"):
        dataset[0]
    assert dataset[1]["mp4"].shape == (1, 3, 64, 96)


def test_damage_inside_is_found_by_verify(folder):
    data = bytearray(video())
    data[len(data) // 3 : len(data) // 3 + 300] = bytes(300)
    write_tar(folder / "a.tar", {"a.mp4": bytes(data), "b.mp4": b"no video", "c.mp4": video()})
    with pytest.raises(DecodeError, match="damaged at or before its frame"):
        IndexedShardDataset(folder, decode={"mp4": "video"})[0]
    assert len(tdfs("verify", folder, "--decode", status=1).out.splitlines()) == 2


def test_a_changed_shard_is_no_bad_sample(folder):
    write_tar(folder / "a.tar", {"a.mp4": video()})
    dataset = IndexedShardDataset(folder, decode={"mp4": VideoDecoder(2)}).on_error("skip")
    dataset[:]
    with (folder / "a.tar").open("r+b") as file:
        file.truncate(900)
    with pytest.raises(StaleShardError):
        dataset[:]


@pytest.mark.parametrize(
    "options",
    [
        {"frames": 0},
        {"fps": 0},
        {"start": "random"},
        {"fps": 1, "start": "end"},
        {"crop": "center"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"frames|fps|start|size"):
        VideoDecoder(**options)
