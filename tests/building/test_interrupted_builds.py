"""Builds that are killed or run out of disk leave the old index or the new."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tdfs import Index, TdfsError, build_index
from tests.support.shards import numbered_tar, numbered_tars
from tests.support.tools import python

KILLED_AT_A_CALL = """
    import os, sys
    from tdfs import Index, build_index

    def kill_at(countdown):
        def count(event, arguments):
            nonlocal countdown
            countdown -= event.startswith(("os.", "open", "sqlite3.", "shutil."))
            if not countdown:
                os.kill(os.getpid(), 9)

        sys.addaudithook(count)

    folder, extra = sys.argv[1], os.path.join(sys.argv[1], "z.tar")
    for point in range(1, 1000):
        os.link(sys.argv[2], extra)
        if not (child := os.fork()):
            kill_at(point)
            build_index(folder)
            os._exit(0)
        was_killed = os.waitpid(child, 0)[1]
        for source in (os.path.join(folder, "tdfs.sqlite"), folder):
            print(*(int(sample["cls"]) for sample in Index(source).read(slice(None))))
        os.unlink(extra)
        build_index(folder)
        if not was_killed:
            break
"""


@pytest.mark.slow
def test_an_indexer_killed_at_every_file_operation(folder, tmp_path):
    numbered_tars(folder, 2, 2)
    numbered_tar(tmp_path / "extra.tar", [4])
    build_index(folder)
    lines = python(KILLED_AT_A_CALL, folder, tmp_path / "extra.tar").splitlines()
    after_the_kill, after_a_refresh = lines[::2], lines[1::2]
    assert 30 < len(after_the_kill) < 999
    assert set(after_the_kill) == {"0 1 2 3", "0 1 2 3 4"}
    assert set(after_a_refresh) == {"0 1 2 3 4"}
    assert len(list((folder / ".tdfs").iterdir())) == 2


@pytest.mark.slow
def test_a_parallel_indexer_killed_at_random_moments(folder):
    expected = numbered_tar(folder / "0.tar", range(1000))
    for shard in range(1, 60):
        (folder / f"{shard}.tar").hardlink_to(folder / "0.tar")
    delays = random.Random(0)
    for _ in range(4):
        command = [sys.executable, "-m", "tdfs", "index", folder, "-j2"]
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
        time.sleep(delays.uniform(0.4, 1.2))
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    assert Index(folder).read(slice(None)) == expected * 60


def fill(disk):
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


@pytest.mark.parametrize("room", [0, 20_000, 60_000])
def test_a_full_disk_under_the_index(room, samples, folder, small_disk):
    path = build_index(folder, output=small_disk / "i.sqlite").path
    added = numbered_tar(folder / "s-3.tar", range(30, 900))
    fill(small_disk)
    os.truncate(small_disk / "filler", (small_disk / "filler").stat().st_size - room)
    with pytest.raises(TdfsError, match=r"i\.sqlite: cannot write the index: .*(full|space)"):
        build_index(folder, output=path)
    assert Index(path).read(slice(None)) == samples
    (small_disk / "filler").unlink()
    assert build_index(folder, output=path).read(slice(None)) == samples + added
