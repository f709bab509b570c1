"""An epoch of image training: shuffled photos, each a random crop to 224 x 224, on two cores."""

import io
import math
import random
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads

_SIDE, _BATCH, _CORES, _SHARDS = 224, 32, 2, 4
_AREAS, _RATIOS = (0.08, 1.0), (3 / 4, 4 / 3)
_PROGRESSIVE_SHARE = 0.1
_SHUFFLE_BUFFER = 100


def photos(workloads: Workloads) -> Rows:
    for size, full_count in (((500, 375), 2560), ((1600, 1200), 640)):
        count = max(workloads.sized(full_count), _CORES * _BATCH)
        name = f"real-photos-{size[0]}-{count}"
        shards = workloads.made(name, partial(_write, size, count))
        decode = {"jpg": tdfs.ImageDecoder(_SIDE, crop="random")}
        dataset = tdfs.IndexedShardDataset(shards, decode=decode)
        loader = tdfs.make_loader(dataset, batch_size=_BATCH, threads=_CORES)
        ours = timed(partial(_take_all, count, partial(_pairs, loader)))
        peers = [Peer("webdataset with Pillow, 2 workers", partial(_webdataset, shards, count))]
        if find_spec("nvidia") and find_spec("nvidia.dali"):
            peers.append(Peer("DALI on the CPU, 2 threads", partial(_dali, shards, count)))
        else:
            print("DALI is not installed, so it is left out", file=sys.stderr)
        work = f"Shuffled {size[0]} x {size[1]} photos, random crop to {_SIDE}, images"
        yield Row(work, ours, peers, count)


def _pairs(loader: DataLoader) -> Iterator[tuple[Any, Any]]:
    return ((batch["jpg"], batch["cls"]) for batch in loader)


def _take_all(count: int, epoch: Any) -> None:
    """Random crops cannot be compared, but each side must give every photo, in the same form."""
    labels = []
    for images, numbers in epoch():
        require_equal((images.shape[1:], images.dtype), ((3, _SIDE, _SIDE), torch.uint8), "form")
        labels += numbers.tolist()
    require_equal(sorted(labels), list(range(count)), "the samples of an epoch")


def _webdataset(shards: list[Path], count: int) -> Measure:
    samples = webdataset.WebDataset(list(map(str, shards)), shardshuffle=_SHARDS)
    pairs = samples.shuffle(_SHUFFLE_BUFFER).decode("pil").to_tuple("jpg", "cls")
    loader = DataLoader(
        pairs.map_tuple(_random_resized_crop, None),
        batch_size=_BATCH,
        num_workers=_CORES,
        persistent_workers=True,
    )
    return timed(partial(_take_all, count, lambda: loader))


def _random_resized_crop(image: Image.Image) -> torch.Tensor:
    """What torchvision's RandomResizedCrop and PILToTensor do, without needing torchvision."""
    for _ in range(10):
        area = image.width * image.height * random.uniform(*_AREAS)
        ratio = math.exp(random.uniform(*map(math.log, _RATIOS)))
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= image.width and height <= image.height:
            left, top = (
                random.randint(0, image.width - width),
                random.randint(0, image.height - height),
            )
            image = image.crop((left, top, left + width, top + height))
            break
    resized = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def _dali(shards: list[Path], count: int) -> Measure:
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=_BATCH, num_threads=_CORES, device_id=None)
    def graph() -> tuple[Any, Any]:
        files, labels = fn.readers.webdataset(
            paths=list(map(str, shards)),
            ext=["jpg", "cls"],
            random_shuffle=True,
            initial_fill=_SHUFFLE_BUFFER,
        )
        crops = fn.decoders.image_random_crop(
            files, random_area=list(_AREAS), random_aspect_ratio=list(_RATIOS)
        )
        return fn.resize(crops, size=[_SIDE, _SIDE]), labels

    def epoch(pipeline: Any) -> Iterable[tuple[Any, Any]]:
        for _ in range(count // _BATCH):
            images, labels = pipeline.run()
            numbers = [int(labels.at(row).tobytes()) for row in range(_BATCH)]
            yield torch.from_numpy(images.as_array()).permute(0, 3, 1, 2), np.array(numbers)

    def measure() -> float:
        """A pipeline that was kept would read ahead on tdfs's time. Building it is not timed."""
        pipeline = graph()
        pipeline.build()
        return timed(partial(_take_all, count, partial(epoch, pipeline)))()

    return measure


def _write(size: tuple[int, int], count: int, folder: Path) -> None:
    """Parts of scikit-learn's two photographs at this size, compressed in many ways."""
    originals, chance = list(map(Image.fromarray, load_sample_images().images)), random.Random(0)
    for shard in range(_SHARDS):
        with webdataset.TarWriter(str(folder / f"shard-{shard:05}.tar")) as writer:
            for number in range(shard, count, _SHARDS):
                jpeg = variation(chance.choice(originals), size, chance)
                writer.write({"__key__": f"{number:09}", "jpg": jpeg, "cls": number})


def variation(original: Image.Image, size: tuple[int, int], chance: random.Random) -> bytes:
    height = original.height * chance.uniform(0.7, 1)
    width = height * size[0] / size[1]
    left, top = (
        chance.uniform(0, original.width - width),
        chance.uniform(0, original.height - height),
    )
    image = original.resize(size, box=(left, top, left + width, top + height))
    file = io.BytesIO()
    (ImageOps.mirror(image) if chance.random() < 0.5 else image).save(
        file,
        "jpeg",
        quality=chance.randint(75, 95),
        subsampling=chance.choice(["4:2:0", "4:4:4"]),
        progressive=chance.random() < _PROGRESSIVE_SHARE,
    )
    return file.getvalue()
