"""Small datasets in the layouts that the manual's recipes show."""

import hashlib
import io
import json
from itertools import combinations

import numpy as np
import pandas as pd
import soundfile
from PIL import Image

from tests.support import robots
from tests.support.shards import image_bytes, write_samples, write_tar, write_zip
from tests.support.tools import run
from tests.support.videos import picture, video_bytes

SCRAPED = range(200)
CORRUPT = (17, 118)
TAKEN_DOWN = (5, 7)
WITHOUT_LATENTS = (11, 150)
SHAPES = [(16, 16), (12, 24), (24, 12)]


def similarity(number):
    return 0.1 if number % 4 == 0 else 0.5


def photo(seed, shape=(8, 8)):
    return image_bytes(
        np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype="u1"), "jpeg"
    )


def write_scraped(folder):
    rows = []
    for number in SCRAPED:
        original = number // 2  # every image was downloaded twice
        height, width = SHAPES[original % 3]
        jpeg = photo(original, (height, width))
        rows.append(
            {
                "key": f"{number:09}",
                "jpg": jpeg[:200] if number in CORRUPT else jpeg,
                "caption": f"IMG_{number}",
                "similarity": similarity(number),
                "sha256": hashlib.sha256(jpeg).hexdigest(),
                "width": width,
                "height": height,
            }
        )
    table = pd.DataFrame(rows)
    for shard, part in table.groupby(table.index // 100):
        samples = ({"__key__": r.key, "jpg": r.jpg, "txt": r.caption} for r in part.itertuples())
        write_samples(folder / "cc" / f"{shard:05}.tar", samples)
        part.drop(columns=["jpg"]).to_parquet(folder / "cc" / f"{shard:05}.parquet")
    captions = table.assign(caption="picture, no. " + table.key)[["key", "caption"]]
    captions.to_csv(folder / "captions.csv", index=False)
    (folder / "takedowns.txt").write_text("".join(f"{number:09}\n" for number in TAKEN_DOWN))
    encoded = (n for n in reversed(SCRAPED) if n not in WITHOUT_LATENTS)
    latents = ({"__key__": f"{n:09}", "latent.npy": np.full(4, n / 256, "f4")} for n in encoded)
    write_samples(folder / "latents" / "0.tar", latents)


def write_speech(folder):
    members, lines = {}, []
    for number in range(30):
        kind, seconds, file = ("wav", "flac")[number % 2], 1 + number * 7 % 20, io.BytesIO()
        soundfile.write(file, np.sin(np.arange(8000 * seconds) / 9) / 2, 8000, format=kind)
        name = f"utt-{number:03}.{kind}"
        members[name] = file.getvalue()
        lines.append(json.dumps({"audio_filepath": name, "text": f"no. {number}"}))
    write_tar(folder / "speech" / "audio_0.tar", members)
    (folder / "speech" / "manifest.jsonl").write_text("\n".join(lines))


def write_street(folder):
    mask = Image.fromarray(np.arange(64, dtype="u1").reshape(8, 8) % 3)
    mask.putpalette([0, 0, 0, 200, 0, 0, 0, 200, 0])
    contents = {
        "images/{}.png": image_bytes(np.zeros((8, 8, 3), "u1")),
        "masks/{}.png": image_bytes(mask),
        "labels/{}.txt": b"1 0.5 0.5 0.2 0.2\n",
    }
    members = {
        f"street/{name.format(n)}": data for name, data in contents.items() for n in range(12)
    }
    write_zip(folder / "street.zip", members)


def write_classes(folder):
    classes = ("n01443537", "n01440764", "n01484850")
    inner = {
        f"{name}.tar": write_tar(
            folder / "inner", {f"{name}_{n}.JPEG": photo(n) for n in range(3)}
        ).read_bytes()
        for name in classes
    }
    write_tar(folder / "ILSVRC2012_img_train.tar", inner)
    top = "tiny-imagenet-200"
    tiny = {f"{top}/train/{c}/images/{c}_{n}.JPEG": photo(n) for c in classes for n in range(3)}
    tiny |= {f"{top}/train/{c}/{c}_boxes.txt": b"" for c in classes}
    write_zip(folder / f"{top}.zip", tiny | {f"{top}/val/images/val_0.JPEG": photo(0)})

    for number in range(8):
        path = folder / "photos" / ("cat", "dog")[number % 2] / f"{number}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.open(io.BytesIO(photo(number))).resize((64, 64), 0).save(path)
    (folder / "parts").mkdir()
    whole = run("tar", "-cz", "photos", cwd=folder).stdout
    run("split", "-b", len(whole) // 3, "-", folder / "parts" / "photos.tar.gz.", input=whole)
    run("7z", "a", "-tzip", "-mm=Deflate64", "from-windows.zip", "photos", cwd=folder)


def write_pets(folder):
    import datasets

    kinds = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        images = [{"bytes": photo(n, (40 + n, 60))} for n in range(8)]
        table = datasets.Dataset.from_dict({"image": images, "label": [0, 1] * 4})
        table.cast(datasets.Features(kinds)).to_parquet(folder / f"pets/data/{name}.parquet")


SIDES = [(256, 330), (256, 308), (375, 250), (120, 300), (200, 200)]
RECORDINGS = [(48000, 1, "mp3"), (32000, 1, "mp3"), (44100, 2, "mp3")]


def write_image_folder(folder):
    for number in range(24):
        split, name = ("train", "train", "val")[number % 3], ("cat", "dog")[number % 2]
        write_file(
            folder / f"animals/{split}/{name}/{number}.jpg", photo(number, SIDES[number % 5])
        )
    write_file(folder / "animals/README.txt", b"Cats and dogs")


def write_captioned(folder):
    for number in range(20):
        write_file(folder / f"art/sketch v1.{number}.jpg", photo(number, SIDES[number % 5]))
        write_file(folder / f"art/sketch v1.{number}.txt", f"no. {number}".encode())


def write_coco(folder):
    """Image n has n objects, and some masks are runs where others are polygons."""
    images, objects = [], []
    for number in range(6):
        name, (height, width) = f"{9 * number:012}.jpg", SIDES[number % 5]
        write_file(folder / "coco/train2017" / name, photo(number, (height, width)))
        images.append({"id": 9 * number, "file_name": name, "height": height, "width": width})
    for turn, number in combinations(range(6), 2):
        runs = {"counts": [3, 4], "size": [8, 8]}
        objects.append(
            {
                "id": len(objects),
                "image_id": 9 * number,
                "bbox": [turn, number, 10, 20 if number == 1 else 20.5],
                "category_id": 90 - turn,
                "segmentation": runs if turn == 3 else [[1.5, 2, 3, 4, 5, 6]],
            }
        )
    described = {"images": images, "annotations": objects, "categories": []}
    write_file(folder / "coco/annotations/instances_train2017.json", json.dumps(described).encode())


def write_common_voice(folder):
    members, lines = {}, ["client_id\tpath\tsentence"]
    for number in range(9):
        (rate, channels, kind), file = RECORDINGS[number % 3], io.BytesIO()
        tone = np.sin(np.arange(rate * (1 + number % 2)) / 9) / 2
        soundfile.write(file, np.tile(tone[:, None], channels), rate, format=kind)
        members[f"cv-corpus/en/clips/common_voice_en_{number}.mp3"] = file.getvalue()
        lines += [f'c{number}\tcommon_voice_en_{number}.mp3\t"No. {number}, he said'] * (number < 7)
    write_tar(folder / "en.tar", members)
    (folder / "train.tsv").write_text("\n".join(lines))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_robots(folder):
    episodes = robots.episodes([9] * 10)
    robots.write_lerobot(folder / "lerobot", episodes)
    robots.write_rlds(folder / "rlds", episodes)
    robots.write_robomimic(folder / "robomimic.hdf5", episodes)
    robots.write_replay_buffer(folder / "pusht.zarr", episodes)
    clips = {f"{n}.mp4": video_bytes([*map(picture, range(15 + 5 * n))]) for n in range(5)}
    write_tar(folder / "clips" / "0.tar", clips)


def write_all(folder):
    for write in (
        write_image_folder,
        write_captioned,
        write_coco,
        write_common_voice,
        write_pets,
        write_scraped,
        write_speech,
        write_street,
        write_classes,
    ):
        write(folder)
