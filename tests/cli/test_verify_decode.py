"""`tdfs verify --decode`."""

import io
import json
import os
import pickle
import wave
import zipfile

import pytest

from tests.support.shards import write_tar, write_zip
from tests.support.tools import tdfs


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def silence():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(800))
    return file.getvalue()


@pytest.mark.slow
def test_verify_lists_every_bad_sample_and_loads_no_pickle(folder, tmp_path):
    good = {"cls": b"1", "wav": silence(), "pkl": pickle.dumps(Trap(str(tmp_path / "ran")))}
    members = {f"{n:03}.{field}": raw for n in range(200) for field, raw in good.items()}
    members |= {"007.cls": b"x", "007.wav": silence()[:-9], "150.jpg": b"<html>"}
    write_tar(folder / "a.tar", sorted(members.items()))
    write_tar(folder / "b.tar", {"gone.cls": b"x"})
    zipped = write_zip(folder / "c.zip", {"y.txt": b"a" * 99, "z.cls": b"2"}, zipfile.ZIP_DEFLATED)
    zipped.write_bytes(zipped.read_bytes()[:35] + b"\xff\xff" + zipped.read_bytes()[37:])
    tdfs("index", folder)
    (folder / "b.tar").unlink()
    done = tdfs("verify", folder, "--decode", "--json", status=1)
    found = list(map(json.loads, done.out.splitlines()))
    assert [tuple(map(one.get, ("shard", "kind", "number", "key", "field"))) for one in found] == [
        ("b.tar", "missing", None, None, None),
        ("a.tar", "undecodable", 7, "007", "cls"),
        ("a.tar", "undecodable", 7, "007", "wav"),
        ("a.tar", "undecodable", 150, "150", "jpg"),
        ("c.zip", "unreadable", 201, "y", None),
    ]
    assert "3 samples will not decode" in done.err
    assert "'pkl' was not decoded in 200 samples" in done.err
    assert not (tmp_path / "ran").exists()
    assert json.loads(tdfs("verify", folder, "--json", status=1).out) == found[0]


@pytest.mark.slow
def test_verify_passes_sound_samples(samples, folder):
    tdfs("index", folder)
    assert tdfs("verify", folder, "--decode").out == ""
