"""The method that Windows Explorer uses for large zips."""

import random
import sys
import zipfile
from types import SimpleNamespace

import inflate64
import pytest

from tdfs import Index, ShardError, TdfsError
from tests.support.shards import overwrite
from tests.support.tools import run

DATA = random.Random(0).randbytes(30_000) * 4 + bytes(3 << 20)


@pytest.fixture
def shard(folder, monkeypatch):
    def compressor(*_):
        deflater = inflate64.Deflater()
        return SimpleNamespace(compress=deflater.deflate, flush=deflater.flush)

    monkeypatch.setattr(zipfile, "_check_compression", lambda _: None)
    monkeypatch.setattr(zipfile, "_get_compressor", compressor)
    with zipfile.ZipFile(folder / "a.zip", "w", 9) as archive:
        for name, data in {"a.bin": DATA, "a.txt": b"short", "a.cls": b""}.items():
            archive.writestr(name, data)
    return folder / "a.zip"


def test_members_are_read(shard):
    assert run("unzip", "-p", shard, "a.bin").stdout == DATA
    assert Index(shard).read([0]) == [{"bin": DATA, "txt": b"short", "cls": b""}]


@pytest.mark.parametrize("offset", [35, 40, 20_000])
def test_damage_is_named(shard, offset):
    overwrite(shard, offset, b"\xff" * 8)
    with pytest.raises(ShardError, match=r"a\.zip"):
        Index(shard).read([0])


def test_the_error_names_the_extra(shard, monkeypatch):
    monkeypatch.setitem(sys.modules, "inflate64", None)
    with pytest.raises(TdfsError, match="`deflate64` extra"):
        Index(shard).read([0])
