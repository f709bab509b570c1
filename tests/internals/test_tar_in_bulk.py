"""Scanning many entries at once gives what reading each does, and what tarfile does."""

import os
import random
import stat
import tarfile
from collections import Counter

import pytest

from indexer.formats import tar as tar_format
from indexer.formats.detect import open_and_scan
from indexer.formats.tar import bulk
from indexer.formats.tar.entry import EntryReader
from indexer.options import BuildOptions
from indexer.storage.local import LocalFile
from indexer.storage.locations import Access
from tdfs import Index, TdfsError
from tests.support.compare import in_tree, on_disk
from tests.support.tools import run

WRITERS = ["gnu", "posix", "ustar", "tarfile"]


def fill(folder, generator, files):
    """With names on both sides of 100 bytes, and times with any number of digits."""
    folders = [folder, folder / "a.b", folder / "é", folder / ("d" * 70) / ("e" * 60)]
    for own in folders:
        own.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        stem = str(number // 2).rjust(generator.choice([1, 8, 80, 90, 92, 93, 94, 95]), "n")
        path = generator.choice(folders) / (stem + (".txt", ".a.b")[number % 2])
        path.write_bytes(generator.randbytes(generator.choice([0, 1, 512, 513, 3000])))
        path.chmod(generator.choice([0o644, 0o600, 0o4755]))
        step = 10 ** generator.randrange(10)
        times = [generator.randrange(10 ** generator.randrange(9, 19)) for _ in range(2)]
        os.utime(path, ns=tuple(time // step * step for time in times))


def archive(folder, tar, writer):
    if writer == "tarfile":
        with tarfile.open(tar, "w") as opened:
            opened.add(folder, ".")
    else:
        run("tar", f"--format={writer}", "-cf", tar, ".", cwd=folder)
    return tar


@pytest.fixture
def scan(monkeypatch):
    """A tar's entries as the scanner lists them, or its error; and how many were read singly."""

    def scan(tar, *, in_bulk):
        entries, calls = [], Counter()
        group, read = tar_format.group_samples, EntryReader.read

        def recording(stream, listing, options):
            numbers = listing.offsets, listing.sizes, listing.modes, listing.mtimes, listing.headers
            entries.extend(zip(listing.names, *numbers, strict=True))
            return group(stream, listing, options)

        with monkeypatch.context() as patch:
            patch.setattr(tar_format, "group_samples", recording)
            patch.setattr(EntryReader, "read", lambda *given: calls.update("r") or read(*given))
            if not in_bulk:
                patch.setattr(bulk.Walker, "walk", lambda *_: None)
            try:
                open_and_scan(LocalFile(str(tar)), Access(), BuildOptions())
            except TdfsError as error:
                return str(error), calls.total()
        return entries, calls.total()

    return scan


def by_tarfile(tar):
    with tarfile.open(tar) as opened:
        return [
            (
                member.name + "/" * member.isdir(),
                member.offset_data,
                member.size,
                (stat.S_IFDIR if member.isdir() else stat.S_IFREG) | member.mode & 0o777,
                int(member.pax_headers.get("mtime", str(member.mtime)).partition(".")[0]),
                member.offset_data - member.offset,
            )
            for member in opened
        ]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("writer", WRITERS)
def test_an_archived_folder_is_scanned_in_bulk(writer, seed, folder, tmp_path, scan):
    fill(folder, random.Random(seed), 80)
    tar = archive(folder, tmp_path / "a.tar", writer)
    expected = by_tarfile(tar)
    assert scan(tar, in_bulk=True) == (expected, 0)
    assert scan(tar, in_bulk=False) == (expected, len(expected))
    assert in_tree(tar, "a.tar") == on_disk(folder)


def with_checksum(header):
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return header


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
def test_changed_headers_are_judged_alike(writer, folder, tmp_path, scan):
    generator = random.Random(0)
    fill(folder, generator, 8)
    tar = archive(folder, tmp_path / "a.tar", writer)
    whole, entries = tar.read_bytes(), by_tarfile(tar)
    for _ in range(int(os.environ.get("TDFS_FAULT_TRIALS", 60))):
        data, (_, offset, *_, length) = bytearray(whole), generator.choice(entries[1:])
        start = offset - length + 512 * generator.randrange(length // 512)
        block = data[start : start + 512]
        places = [at for at in range(512) if any(block[max(at - 1, 0) : at + 1])]
        if is_header := block[257:262] == b"ustar":
            places = generator.choice([places, [0, 345, 262, *range(99, 157)]])
        block[generator.choice(places)] = generator.choice(b"\0\n ./=-0125789xL")
        data[start : start + 512] = (
            with_checksum(block) if is_header and generator.random() < 0.8 else block
        )
        tar.write_bytes(data)
        assert scan(tar, in_bulk=True)[0] == scan(tar, in_bulk=False)[0]


def record(text):
    length = next(n for n in range(len(text), len(text) + 7) if n == len(f"{n} {text}\n"))
    return f"{length} {text}\n".encode()


@pytest.mark.parametrize(
    ("body", "name", "mtime"),
    [
        (record("mtime=9999999999.5"), "a.txt", 1 << 33),
        (record("mtime=12345678901"), "a.txt", 1 << 33),
        (record("mtime=1700000000.999999999"), "a.txt", 1_700_000_000),
        (record("mtime=1") + record("mtime=20.x"), "a.txt", 20),
        (record("mtime=20") + record("mtime="), "a.txt", 7),
        (record("mtime=-5.5"), "a.txt", 7),
        (record("mtime=1e10"), "a.txt", 7),
        (record("uid=1234567890") + record("gname=x") + record("path=b\n.txt"), "b\n.txt", 7),
        (record("path=b.txt") + record("path="), "a.txt", 7),
        (record("path=b.txt\0c"), "b.txt", 7),
        (record("atime=1.5") * 12 + record("path=b.txt"), "b.txt", 7),
        (record("path=" + "n" * 502), "n" * 502, 7),
        (record("path=" + "n" * 503), "n" * 503, 7),
        (record("mtime=1700000000.5")[:-1] + b"5", None, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_rare_pax_records(body, name, mtime, tmp_path, scan):
    extension, member = tarfile.TarInfo("x"), tarfile.TarInfo("a.txt")
    extension.type, extension.size, member.mtime = tarfile.XHDTYPE, len(body), 7
    blocks = [extension.tobuf(), body, bytes(-len(body) % 512), member.tobuf(), bytes(1024)]
    (tmp_path / "a.tar").write_bytes(b"".join(blocks))
    found = scan(tmp_path / "a.tar", in_bulk=True)[0]
    assert found == scan(tmp_path / "a.tar", in_bulk=False)[0]
    assert (found[0][0], found[0][4]) == (name, mtime) if name else "damaged PAX record" in found


def test_files_in_no_order_make_the_samples_that_their_names_say(folder, tmp_path):
    fill(folder, random.Random(0), 80)
    tar, expected = archive(folder, tmp_path / "a.tar", "gnu"), {}
    for name in run("tar", "--quoting-style=literal", "-tf", tar).stdout.decode().splitlines():
        if (path := folder / name).is_file():
            stem, _, field = path.name.partition(".")
            expected.setdefault((path.parent, stem), {})[field] = path.read_bytes()
    assert Index(tar).read(slice(None)) == list(expected.values())
