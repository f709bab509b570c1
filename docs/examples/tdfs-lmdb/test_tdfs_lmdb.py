import io
import os
from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image

import tdfs
from tdfs.plugins.testing import FormatTests


def write_entries(path, entries, **options):
    """Gives them as the library reads them back."""
    with lmdb.open(str(path), lock=False, **options) as database:
        with database.begin(write=True) as transaction:
            transaction.cursor().putmulti(entries.items())
        with database.begin() as transaction:
            return dict(transaction.cursor())


class TestLmdb(FormatTests):
    format = "lmdb"
    format_options = {"pattern": r"(?P<key>\d+)\.(?P<field>\w+)"}  # noqa: RUF012
    needs_local_file = True

    def write(self, folder, numbers):
        entries = {b"%03d.cls" % n: b"%d" % n for n in numbers}
        entries |= {b"%03d.bin" % n: bytes([n]) * 3000 for n in numbers if n % 3}
        samples = {}
        for name, value in write_entries(folder, entries).items():
            key, field = name.decode().split(".")
            sample = samples.setdefault(key, {"__key__": key})
            sample[field] = int(value) if field == "cls" else value
        return list(samples.values())


def test_without_a_pattern_each_entry_is_a_sample(tmp_path):
    entries = {n.to_bytes(4, "big"): b"x" * n for n in range(0, 1024, 128)}
    entries = write_entries(tmp_path / "one-file.lmdb", entries, subdir=False)
    dataset = tdfs.IndexedShardDataset(tmp_path, as_dict=True)
    assert [sample["value"] for sample in dataset] == list(entries.values())


@pytest.mark.parametrize(
    ("pattern", "message"), [(".*", "needs a group"), ("(?P<key>.).", "two entries are")]
)
def test_a_pattern_that_does_not_do(tmp_path, pattern, message):
    write_entries(tmp_path, {b"a1": b"", b"a2": b""})
    with pytest.raises(tdfs.ShardError, match=rf"data\.mdb.*{message}"):
        tdfs.build_index(tmp_path, format_options={"pattern": pattern})


@pytest.mark.skipif(not os.environ.get("TDFS_PUBLISHED"), reason="TDFS_PUBLISHED is not set")
def test_the_word_images_of_mmocr(tmp_path):
    folder = Path(os.environ["TDFS_PUBLISHED"], "lmdb", "imgs.lmdb")
    options = {"pattern": r"(?P<field>image|label)-(?P<key>\d+)"}
    index = tdfs.build_index(folder, output=tmp_path / "index", format_options=options)
    samples = list(tdfs.IndexedShardDataset(index, decode={"label": bytes.decode}, as_dict=True))
    with lmdb.open(str(folder), readonly=True, lock=False) as database, database.begin() as entries:
        assert len(samples) == int(entries.get(b"num-samples"))
        for n, sample in enumerate(samples, 1):
            image = Image.open(io.BytesIO(entries.get(b"image-%09d" % n))).convert("RGB")
            assert np.array_equal(sample["image"].permute(1, 2, 0), image)
            assert sample["label"] == entries.get(b"label-%09d" % n).decode()
    assert os.listdir(folder) == ["data.mdb"]
