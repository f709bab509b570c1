"""Loose files beside torchvision's ImageFolder, if that is installed; and resampled speech."""

import io
import os
import random
import shutil
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.photos import variation
from benchmarks.reading import epoch
from benchmarks.workloads import Workloads, shuffled_batches

_SIDE, _BATCH, _CORES, _RATE = 224, 32, 2, 16000
_SIZES = [(224, 224), (192, 256), (256, 192)]


def _write_classes(folder: Path, classes: int, each: int, is_empty: bool) -> None:
    originals, chance = list(map(Image.fromarray, load_sample_images().images)), random.Random(0)
    for name in (f"n{number:08}" for number in range(classes)):
        (folder / "shard" / name).mkdir(parents=True)
        for number in range(each):
            jpeg = b"" if is_empty else variation(chance.choice(originals), (500, 375), chance)
            (folder / "shard" / name / f"{name}_{number}.JPEG").write_bytes(jpeg)
    time.sleep(2)  # or the folders would count as still changing


def _beside(name: str, prepare: Any) -> list[Peer]:
    return [Peer(name, prepare)] if find_spec("torchvision") else []


def loose(workloads: Workloads) -> Rows:
    classes = workloads.sized(200)
    write = partial(_write_classes, classes=classes, each=1300, is_empty=True)
    (folder,) = workloads.made(f"empty-classes-{classes}", write)

    def listing() -> Measure:
        from torchvision.datasets import ImageFolder

        require_equal(len(ImageFolder(folder)), len(tdfs.Index(folder)), "the count")
        return timed(lambda: ImageFolder(folder))

    peers, count = _beside("`ImageFolder`", listing), classes * 1300
    forget = partial(shutil.rmtree, os.environ["TDFS_CACHE_DIR"], ignore_errors=True)
    yield Row("Indexing loose files", timed(lambda: tdfs.Index(folder), forget), peers, count)
    yield Row("Opening loose files again", timed(lambda: tdfs.Index(folder)), peers, count)
    yield from _crops(workloads)


def _crops(workloads: Workloads) -> Rows:
    each = workloads.sized(160)
    write = partial(_write_classes, classes=16, each=each, is_empty=False)
    (folder,) = workloads.made(f"photo-classes-{each}", write)

    def cropping(decoder: tdfs.ImageDecoder) -> Measure:
        dataset = tdfs.IndexedShardDataset(folder, labels="folder", decode={"jpeg": decoder})
        return _epoch_of(tdfs.make_loader(dataset, batch_size=_BATCH, threads=_CORES))

    def theirs() -> Measure:
        from torchvision import datasets, transforms

        crop = transforms.Compose([transforms.RandomResizedCrop(_SIDE), transforms.PILToTensor()])
        workers: dict[str, Any] = {"num_workers": _CORES, "persistent_workers": True}
        return _epoch_of(DataLoader(datasets.ImageFolder(folder, crop), _BATCH, True, **workers))

    work = f"Shuffled loose 500 x 375 photos, random crop to {_SIDE}, images"
    ours = cropping(tdfs.ImageDecoder(_SIDE, crop="random"))
    yield Row(work, ours, _beside("`ImageFolder`, 2 workers", theirs), 16 * each)
    one_size = Peer("one size", lambda: cropping(tdfs.ImageDecoder(_SIZES[1], crop="center")))
    ours = cropping(tdfs.ImageDecoder(_SIZES, crop="center"))
    yield Row("Loose photos at the nearest of three sizes, images", ours, [one_size], 16 * each)


def _epoch_of(loader: DataLoader[Any]) -> Measure:
    return timed(lambda: require_equal(sum(1 for _ in loader), len(loader), "the batches"))


def _write_speech(folder: Path, kind: str, count: int) -> None:
    """Recordings of 2 to 10 seconds at three rates, a quarter of them in stereo."""
    import soundfile

    generator = np.random.default_rng(0)
    with tdfs.ShardWriter(folder / "shard.tar") as writer:
        for number in range(count):
            rate = (16000, 22050, 48000)[number % 3]
            shape = int(rate * generator.uniform(2, 10)), 1 + (number % 4 == 0)
            audio = np.sin(generator.normal(0.1, 0.05, shape).cumsum(0)) / 4
            soundfile.write(file := io.BytesIO(), audio, rate, format=kind)
            writer.write({kind: file.getvalue()})


def speech(workloads: Workloads) -> Rows:
    count = workloads.sized(120)
    for kind in ("wav", "flac", "mp3"):
        shards = workloads.made(
            f"speech-{kind}-{count}", partial(_write_speech, kind=kind, count=count)
        )
        index = tdfs.build_index(shards, output=workloads.scratch(kind) / "speech.sqlite")
        ours, theirs = (
            tdfs.IndexedShardDataset(index, decode={kind: decoder}, as_dict=True)
            for decoder in (tdfs.AudioDecoder(_RATE, mono=True), _by_hand)
        )
        require_equal(
            float((ours[0][kind] - theirs[0][kind]).abs().max()) < 1e-3, True, "the audio"
        )
        batches = shuffled_batches(count, 16)
        peer = Peer("soundfile with soxr", partial(epoch, theirs.__getitem__, batches))
        work = f"{kind.upper()} speech, resampled to 16 kHz in mono, recordings"
        yield Row(work, epoch(ours.__getitem__, batches), [peer], sum(map(len, batches)))


def _by_hand(raw: bytes) -> Any:
    import soundfile
    import soxr

    frames, rate = soundfile.read(io.BytesIO(raw), dtype="float32")
    frames = frames.mean(1) if frames.ndim > 1 else frames
    return frames if rate == _RATE else soxr.resample(frames, rate, _RATE)
