"""Shards from the formats' own writers."""

import io
import json
import os
import random
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import torch
import webdataset
from PIL import Image
from tensordict import TensorDict

from tests.support.tools import FIXTURES


def write_tar(path, members, mode="w", **options):
    """`members` are names with bytes, or with attributes of a `TarInfo`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.mtime = 1_700_000_000
            if isinstance(content, bytes):
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
            else:
                for attribute, value in content.items():
                    setattr(info, attribute, value)
                archive.addfile(info)
    return path


def symlink(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


def hardlink(target):
    return {"type": tarfile.LNKTYPE, "linkname": target}


DIRECTORY = {"type": tarfile.DIRTYPE, "mode": 0o755}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_samples(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def numbered_tar(path, numbers, size=100):
    """Sample n has `cls` n and a payload that depends on n. Returns each sample's bytes."""
    samples = [{"bin": random.Random(n).randbytes(size), "cls": b"%d" % n} for n in numbers]
    write_samples(
        path, ({"__key__": f"{n:06}", **s} for n, s in zip(numbers, samples, strict=True))
    )
    return samples


def numbered_tars(folder, shards, per_shard, size=100):
    return [
        sample
        for shard in range(shards)
        for sample in numbered_tar(
            folder / f"s-{shard}.tar", range(shard * per_shard, (shard + 1) * per_shard), size
        )
    ]


def rollout(rows, first=0):
    generator = torch.Generator().manual_seed(first)
    entries = {
        "step": torch.arange(first, first + rows),
        "obs": {
            "state": torch.randn(rows, 5, generator=generator),
            "pixels": torch.randint(256, (rows, 3, 4, 4), generator=generator, dtype=torch.uint8),
        },
    }
    return TensorDict(entries, [rows])


def image_bytes(pixels, kind="png"):
    file = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(file, kind)
    return file.getvalue()


def overwrite(path, offset, data, keep_time=False):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_time else 10**9)))


def replace(path):
    numbered_tar(path.with_name("new"), range(100, 110))
    path.with_name("new").replace(path)


CHANGES = {
    "truncated": lambda path: os.truncate(path, 2048),
    "grown": lambda path: os.truncate(path, path.stat().st_size + 512),
    "deleted": lambda path: path.unlink(),
    "replaced": replace,
    "overwritten": lambda path: overwrite(path, 1536, b"!"),
    "overwritten, time kept": lambda path: overwrite(path, 1536, b"!", keep_time=True),
}


def one_mds_value(folder, encoding, raw):
    """An MDS dataset of one sample, whose column `x` holds these bytes."""
    sample = len(raw).to_bytes(4, "little") + raw
    columns = {"column_names": ["x"], "column_encodings": [encoding], "column_sizes": [None]}
    header = json.dumps(columns).encode()
    start = 12 + len(header)
    shard = struct.pack("<III", 1, start, start + len(sample)) + header + sample
    folder.mkdir(exist_ok=True)
    (folder / "shard.00000.mds").write_bytes(shard)
    entry = {"format": "mds", "version": 2, "samples": 1, "compression": None, "zip_data": None}
    entry |= columns
    entry["raw_data"] = {"basename": "shard.00000.mds", "bytes": len(shard), "hashes": {}}
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [entry]}))
    return folder


def copy_case(name, to):
    expected = json.loads((FIXTURES / "mds" / name / "expected.json").read_text())["samples"]
    return Path(shutil.copytree(FIXTURES / "mds" / name, to / name)), expected
