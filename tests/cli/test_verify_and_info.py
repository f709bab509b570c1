"""`tdfs verify --decode`, and what `tdfs info` offers to attach."""

import io
import json
import os
import pickle
import shlex
import threading
import wave
import zipfile

import pytest

from indexer import open_shards
from indexer.building import prospects
from indexer.reading.shards import Shard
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


@pytest.mark.slow
def test_the_commands_that_info_offers_work_as_they_stand(tmp_path):
    folder = tmp_path / "it's [a] $set"
    for n in range(2):
        write_tar(folder / f"{n}.tar", {f"k{n}.json": b'{"key": 1, "size": {"w": 3}, "url": ""}'})
        (folder / f"{n}.csv").write_text(f"key,score\nk{n},{n}\n")
    (folder / "more.jsonl").write_text('{"key": "k0", "caption": "x"}\n')
    lines = tdfs("info", folder).out.splitlines()
    assert "keys in json: key, size.w, url" in lines
    commands = [line[line.index("tdfs attach") :] for line in lines if "tdfs attach" in line]
    assert len(commands) == 3
    for command in commands:
        tdfs(*shlex.split(command)[1:])
    facts = json.loads(tdfs("info", folder, "--json").out)
    assert list(facts["columns"]) == ["size_w", "score", "caption"]
    assert facts["unattached_tables"] == []


def test_info_outlasts_bad_json_and_shards_that_fail_or_hang(folder, monkeypatch):
    write_tar(folder / "a.tar", {"a.json": b"{", "b.json": b'{"x": 1}'})
    write_tar(folder / "b.tar", {"c.json": b'{"y": 1}'})
    shards = open_shards(folder)
    (folder / "b.tar").unlink()
    assert prospects.find_prospects(shards).json_keys == {"json": ["x"]}
    over = threading.Event()
    monkeypatch.setattr(Shard, "read", lambda *_: over.wait() and b'{"late": 1}')
    monkeypatch.setattr(prospects, "_PATIENCE_SECONDS", 0.05)
    assert prospects.find_prospects(shards).json_keys == {}
    over.set()
