"""A writer that is killed, runs out of disk, or shares its folder with others."""

import os
import random
import signal
import subprocess
import sys
import tarfile
import textwrap
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

from tdfs import Index, IndexedShardDataset, ShardWriter, TdfsError
from tdfs.writing.series import ShardSeries
from tests.support.shards import numbered_tars
from tests.support.tools import python, run, tdfs

each_suffix = pytest.mark.parametrize("suffix", [".tar", ".tar.zst", ".tdz"])

# Forks a writer for each n, and kills it before its n-th change to the file system or sample.
KILLED_AT_EVERY_STEP = """
    import itertools, os, shutil, signal, sys
    from tdfs import ShardWriter

    root, name, old = sys.argv[1:]
    EVENTS = "os.link", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "fcntl.flock", "sample"

    def write(folder, steps_left):
        def step(event, arguments):
            if event in EVENTS and next(steps_left) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(step)
        with ShardWriter(f"{folder}/{name}", max_samples=2, overwrite=bool(old)) as writer:
            for number in range(5):
                sys.audit("sample")
                writer.write({"txt": f"new {number} " * 2000})

    for steps in itertools.count():
        folder = f"{root}/{steps}"
        shutil.copytree(old, folder) if old else os.mkdir(folder)
        if not (child := os.fork()):
            write(folder, itertools.count(steps, -1))
            os._exit(0)
        print(status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        if status != -signal.SIGKILL:
            break
"""
NEW = [f"new {number} " * 2000 for number in range(5)]


def write_texts(pattern, texts, **options):
    with ShardWriter(pattern, max_samples=2, **options) as writer:
        for text in texts:
            writer.write({"txt": text})


def texts_in(folder):
    return list(IndexedShardDataset(folder)[:]["txt"]) if list(folder.glob("s-*")) else []


def killed_folders(root, name, old=""):
    root.mkdir()
    *killed, last = map(int, python(KILLED_AT_EVERY_STEP, root, name, old).split())
    assert (set(killed), last) == ({-signal.SIGKILL}, 0)
    return [root / str(steps) for steps in range(len(killed))]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".tar.zst", ".tdz"])
def test_a_killed_writer_leaves_whole_shards_and_can_be_run_again(suffix, tmp_path):
    lengths = set()
    for folder in killed_folders(tmp_path / "runs", f"s-%d{suffix}"):
        texts = texts_in(folder)
        assert texts == NEW[: len(texts)]
        lengths.add(len(texts))
        write_texts(folder / f"s-%d{suffix}", ["again"], overwrite=True)
        assert set(os.listdir(folder)) == {f"s-0{suffix}", "tdfs.sqlite", ".tdfs"}
        assert texts_in(folder) == ["again"]
    assert lengths == {0, 2, 4, 5}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["s-%d.tar", "s-%d.mds"])
def test_a_killed_overwrite_leaves_all_the_old_or_all_the_new(name, tmp_path):
    old = [f"old {number}" for number in range(8)]
    write_texts(tmp_path / "old" / name, old)
    outcomes = []
    for number, folder in enumerate(killed_folders(tmp_path / "runs", name, tmp_path / "old")):
        with suppress(TdfsError):
            assert texts_in(folder) in (old, NEW)
        with suppress(FileExistsError):
            ShardWriter(folder / name, **[{}, {"append": True}, {"overwrite": True}][number % 3])
        outcomes.append(texts_in(folder))
    first_new = outcomes.index(NEW)
    assert outcomes == [old] * first_new + [NEW] * (len(outcomes) - first_new)


@pytest.mark.parametrize("suffix", [".tar.zst", ".tdz", ".mds"])
@pytest.mark.parametrize("during", ["_count", "_end_shard", "encode"])
def test_ctrl_c_at_any_moment_keeps_whole_samples(suffix, during, folder):
    def interrupted(series, *arguments):
        if series.samples >= 3:
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)
        return original(series, *arguments)

    original, handler = getattr(ShardSeries, during), signal.getsignal(signal.SIGINT)
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(ShardSeries, during, interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_texts(folder / f"s-%d{suffix}", NEW)
    assert texts_in(folder) == NEW[: 3 if during == "encode" else 4]
    assert signal.getsignal(signal.SIGINT) is handler


def test_writers_that_close_in_any_order_give_ctrl_c_back(folder):
    handler = signal.getsignal(signal.SIGINT)
    for writer in [ShardWriter(folder / f"{name}.tar") for name in "abc"]:
        writer.close()
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_shard_is_on_disk_before_it_has_its_name(folder, monkeypatch):
    synced, sync = {}, os.fsync

    def record(descriptor):
        status = os.fstat(descriptor)
        synced.setdefault(status.st_ino, (status.st_size, (folder / "a.tar").exists()))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    with ShardWriter(folder / "a.tar") as writer:
        writer.write({"cls": 1})
    shard = (folder / "a.tar").stat()
    assert synced[shard.st_ino] == (shard.st_size, False)
    assert synced[folder.stat().st_ino][1]


def noise(number, size=30_000):
    return np.frombuffer(random.Random(number).randbytes(size), np.uint8)


@each_suffix
@pytest.mark.parametrize("max_samples", [8, 20])
def test_a_full_disk(suffix, max_samples, small_disk):
    writer = ShardWriter(small_disk / f"s-%d{suffix}", max_samples=max_samples)
    with pytest.raises(TdfsError, match=rf"s-\d{suffix}: cannot write: No space") as raised:
        [writer.write({"npy": noise(number)}) for number in range(100)]
    kept = max_samples * len(writer.paths)
    assert f"Complete so far: {kept} samples" in str(raised.value)
    assert sorted(small_disk.iterdir()) == writer.paths
    for attempt in (lambda: writer.write({"cls": 1}), writer.close):
        with pytest.raises(TdfsError, match="writing has failed"):
            attempt()
    read = IndexedShardDataset(writer.paths) if kept else []
    assert [sample["npy"].tolist() for sample in read] == [noise(n).tolist() for n in range(kept)]


def test_a_disk_too_full_for_the_index_keeps_the_shards(small_disk):
    writer = ShardWriter(small_disk / "a.tar")
    writer.write({"npy": noise(0, 1_030_000)})
    with pytest.raises(TdfsError, match="cannot write the index"):
        writer.close()
    with tarfile.open(small_disk / "a.tar") as archive:
        assert archive.extractfile("000000000.npy").read().endswith(noise(0, 1_030_000).tobytes())


def test_pack_onto_a_full_disk_keeps_what_it_was_to_overwrite(folder, small_disk):
    numbered_tars(folder, 1, 40, size=30_000)
    write_texts(small_disk / "s-%d.tar", ["old"])
    done = tdfs("pack", folder, small_disk / "s-%d.tar", "--max-samples=5", "--overwrite", status=1)
    assert "No space left" in done.err
    assert set(os.listdir(small_disk)) == {"s-0.tar", "tdfs.sqlite", ".tdfs"}
    assert texts_in(small_disk) == ["old"]


@pytest.mark.slow
def test_ranks_that_close_together_leave_one_whole_index(folder):
    code = """
        import sys
        from tdfs import ShardWriter

        folder, rank = sys.argv[1:]
        with ShardWriter(f"{folder}/r{rank}-%d.tar", max_samples=3) as writer:
            for number in range(10):
                writer.write({"txt": f"{rank} {number}"})
            print(flush=True)
            sys.stdin.read()
        assert writer.index.read([-1]) == [{"txt": f"{rank} 9".encode()}]
    """
    command = [sys.executable, "-c", textwrap.dedent(code), folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([*command, str(rank)], **pipes) for rank in range(4)]
    for rank in ranks:
        with rank.stdout:
            rank.stdout.readline()
    for rank in ranks:
        rank.stdin.close()
    assert [rank.wait() for rank in ranks] == [0] * 4
    index = Index(folder / "tdfs.sqlite")
    expected = [{"txt": b"%d %d" % (rank, number)} for rank in range(4) for number in range(10)]
    assert index.read(range(len(index))) == expected


@each_suffix
@pytest.mark.slow
def test_a_shard_is_not_held_in_memory(suffix, folder):
    frame = np.zeros(1 << 18, np.uint8)
    tracemalloc.start()
    try:
        with ShardWriter(folder / f"a{suffix}") as writer:
            for _ in range(256):
                writer.write({"npy": frame})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(writer.index), peak < 24 << 20) == (256, True)


def test_a_writer_that_is_never_closed_keeps_its_samples(folder):
    code = f"""import tdfs
writers = [tdfs.ShardWriter({str(folder)!r} + name) for name in ("/s-%d.tar", "/s-%d.mds")]
for writer in writers:
    writer.write({{"txt": "kept"}})"""
    assert b"never closed" in run(sys.executable, "-c", code).stderr
    assert texts_in(folder) == ["kept", "kept"]
