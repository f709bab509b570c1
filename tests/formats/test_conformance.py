"""The suite that plug-ins get, for each built-in format. The example plug-in runs it for LMDB."""

import csv
import io
import json
import os
import tarfile
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensordict
import torch
import zarr
from PIL import Image

from benchmarks.peers import import_streaming
from tdfs.plugins.testing import FormatTests
from tests.support import robots, tables, tfrecords
from tests.support.shards import image_bytes
from tests.support.tokens import documents, write_megatron
from tests.support.videos import frames_of

pytestmark = pytest.mark.slow


def row(n):
    return {
        "n": 300 + n,
        "text": f"naïve {n}",
        "data": np.random.default_rng(n).bytes(3000 + n),
        "vector": np.arange(3, dtype="float32") + n / 4,
    }


def members(numbers):
    for n in numbers:
        np.save(vector := io.BytesIO(), row(n)["vector"])
        yield f"a/{n:03}.cls", b"%d" % n
        yield f"a/{n:03}.npy", vector.getvalue()
        yield f"a/{n:03}.png", image_bytes(np.full((4, 5, 3), [n, 1, 2], "u1"), "png")
        yield f"a/{n:03}.bin", row(n)["data"]
        if n % 3:
            yield f"a/{n:03}.txt", row(n)["text"].encode()


def grouped(files):
    parsers = {
        "cls": json.loads,
        "npy": lambda data: np.load(io.BytesIO(data)),
        "png": lambda data: np.array(Image.open(io.BytesIO(data))).transpose(2, 0, 1),
        "bin": bytes,
        "txt": bytes.decode,
    }
    samples = {}
    for name, data in files:
        key, field = name.split(".")
        samples.setdefault(key, {"__key__": key})[field] = parsers[field](data)
    return list(samples.values())


class TestTar(FormatTests):
    format = "tar"

    def write(self, folder, numbers):
        with tarfile.open(folder / "a.tar", "w") as archive:
            for name, data in members(numbers):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        with tarfile.open(folder / "a.tar") as archive:
            return grouped((member.name, archive.extractfile(member).read()) for member in archive)


class TestZip(FormatTests):
    format = "zip"

    def write(self, folder, numbers):
        with zipfile.ZipFile(folder / "a.zip", "w") as archive:
            for name, data in members(numbers):
                archive.writestr(name, data, zipfile.ZIP_DEFLATED if "npy" in name else None)
        with zipfile.ZipFile(folder / "a.zip") as archive:
            return grouped((name, archive.read(name)) for name in archive.namelist())


class TestTdz(FormatTests):
    format, name = "tensordict", "a.tdz"

    def write(self, folder, numbers):
        n = torch.tensor(numbers)
        columns = {"n": n + 300, "vector": n[:, None] / 4 + torch.arange(300)}
        tensordict.TensorDict(columns, [len(n)]).save(str(folder / self.name))
        saved = tensordict.load(str(folder / self.name))
        return [{"n": int(own["n"]), "vector": own["vector"].numpy().copy()} for own in saved]


class TestTensorDictFolder(TestTdz):
    name, needs_local_file = "a", True


class TestMds(FormatTests):
    format = "mds"

    def write(self, folder, numbers):
        streaming = import_streaming()
        columns = {"n": "int", "text": "str", "data": "bytes", "vector": "ndarray:float32:3"}
        with streaming.MDSWriter(out=str(folder), columns=columns) as writer:
            for n in numbers:
                writer.write(row(n))
        (entry,) = json.loads((folder / "index.json").read_text())["shards"]
        shard = streaming.base.format.reader_from_json(str(folder), None, entry)
        return [shard[place] for place in range(len(shard))]


class TestParquet(FormatTests):
    format = "parquet"

    def save(self, folder, table):
        pq.write_table(table, folder / "a.parquet", row_group_size=3)
        return folder / "a.parquet"

    def write(self, folder, numbers):
        types = {"n": "int64", "text": "string", "data": "binary"}
        schema = pa.schema(types | {"vector": pa.list_(pa.float32(), 3)})
        rows = [row(n) if n % 3 else row(n) | {"text": None} for n in numbers]
        saved = tables.read(self.save(folder, pa.Table.from_pylist(rows, schema))).to_pylist()
        saved = [own | {"vector": np.float32(own["vector"])} for own in saved]
        return [{name: value for name, value in own.items() if value is not None} for own in saved]


class TestArrow(TestParquet):
    format = "arrow"

    def save(self, folder, table):
        return tables.write_arrow(folder / "a.arrow", table, rows=3)


class TestTfRecord(FormatTests):
    format = "tfrecord"

    def write(self, folder, numbers):
        records = [
            tfrecords.example(
                {"n": [300 + n], "data": [row(n)["data"]], "vector": row(n)["vector"].tolist()}
                | ({"note": [b"\0%d" % n]} if n % 3 else {})
            )
            for n in numbers
        ]
        shard = tfrecords.write_records(folder / "a.tfrecord", records)
        return [
            {name: np.float32(own) if name == "vector" else own[0] for name, own in found.items()}
            for found in map(tfrecords.features_of, tfrecords.records_of(shard))
        ]


class TestJsonLines(FormatTests):
    format = "jsonl"

    def write(self, folder, numbers):
        rows = [
            {"n": 300 + n, "vector": [n / 4, 1.5]} | {f"text{n % 2}": f"naïve {n}"} for n in numbers
        ]
        (folder / "a.jsonl").write_text("".join(json.dumps(own) + "\n" for own in rows))
        return [own | {"vector": np.array(own["vector"])} for own in rows]


class TestCsv(FormatTests):
    format = "csv"

    def write(self, folder, numbers):
        rows = [{"n": 300 + n, "text": f"naïve, {n}"} for n in numbers]
        with (folder / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(own.values() for own in rows)])
        return rows


class TestTokens(FormatTests):
    format = "tokens"

    def write(self, folder, numbers):
        write_megatron(folder / "a", docs := documents([300 + n for n in numbers], numbers[0]))
        return [{"input_ids": doc.astype("int64")} for doc in docs]


class TestHdf5(FormatTests):
    format = "hdf5"

    def write(self, folder, numbers):
        rows = [{name: row(n)[name] for name in ("n", "text", "vector")} for n in numbers]
        with h5py.File(folder / "a.h5", "w") as file:
            file["n"], file["text"] = ([own[name] for own in rows] for name in ("n", "text"))
            file.create_dataset("vector", data=[own["vector"] for own in rows], compression="gzip")
        return rows


class TestZarr(FormatTests):
    format = "zarr"

    def write(self, folder, numbers):
        rows = [{"n": 300 + n, "vector": np.random.default_rng(n).random(900)} for n in numbers]
        root = zarr.open_group(folder / "a.zarr", mode="w")
        root["n"], root["vector"] = (np.array([own[name] for own in rows]) for name in rows[0])
        return rows


class TestRlds(FormatTests):
    format = "rlds"

    def write(self, folder, numbers):
        robots.write_features(folder, {"x": robots.tensor("float32", 2)}, n=robots.tensor("int64"))
        rows = [{"n": 300 + n, "steps/x": np.full((90 + n, 2), n, "float32")} for n in numbers]
        stored = ({"n": [own["n"]], "steps/x": own["steps/x"].ravel().tolist()} for own in rows)
        tfrecords.write_records(
            folder / "a.tfrecord-00000-of-00001", map(tfrecords.example, stored)
        )
        return rows


class TestLeRobot(FormatTests):
    format = "lerobot"

    def _cut_short(self):
        """The largest file is a table in meta/, which only a scan reads."""
        os.truncate(next(self._folder.glob("part-1/videos/**/*.mp4")), 900)

    def write(self, folder, numbers):
        robots.write_lerobot(folder, robots.episodes([len(numbers)], numbers[0]), ["camera"])
        rows = pq.read_table(folder / "data/chunk-000/file-000.parquet").to_pylist()
        frames = frames_of(next(folder.rglob("*.mp4")).read_bytes())
        arrays = (
            {name: np.float32(own[name]) for name in ("action", "observation.state")}
            for own in rows
        )
        return [
            own | more | {"camera": frame, "task": "push the block"}
            for own, more, frame in zip(rows, arrays, frames, strict=True)
        ]


class TestFiles(FormatTests):
    format = "files"
    # A loose file is read as it now is, unless the index has values from it.
    test_a_shard_that_is_cut_short_while_it_is_open = None
    test_a_shard_that_was_cut_short_gives_no_wrong_sample = None

    def write(self, folder, numbers):
        for n in numbers:
            (folder / f"{n:03}.txt").write_text(f"naïve {n}")
            (folder / f"{n:03}.cls").write_text(str(300 + n))
        return [
            {"__key__": f"{folder.name}/{n:03}", "txt": f"naïve {n}", "cls": 300 + n}
            for n in numbers
        ]
