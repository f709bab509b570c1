"""Building, refreshing and publishing."""

import os
import signal
import subprocess
import sys

import pytest

from indexer import Indexer
from tdfs import Index, TdfsError, TdfsWarning, build_index
from tests.support.compare import in_tree
from tests.support.shards import numbered_tar, numbered_tars, overwrite, rollout, write_zip
from tests.support.tools import python, tdfs, wait_until


def state_of(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_nothing_is_written_if_nothing_changed(samples, folder):
    build_index(folder)
    before = state_of(folder)
    (folder / "s-1.tar").chmod(0o400)
    assert not Indexer(folder).update().is_new
    assert state_of(folder) == before


def test_only_new_and_changed_shards_are_scanned(samples, folder):
    numbered_tar(folder / "s-3.tar", [99])
    build_index(folder)
    (folder / "s-0.tar").unlink()
    first = numbered_tar(folder / "a.tar", [100, 101])
    last = numbered_tar(folder / "s-3.tar", [102])
    assert Indexer(folder).update().scanned == 2
    assert Index(folder).read(slice(None)) == first + samples[10:] + last


def test_new_content_under_the_old_size_and_time_is_noticed(samples, folder):
    build_index(folder)
    overwrite(folder / "s-0.tar", 1536, b"!", keep_time=True)
    assert Index(folder).read([0])[0]["bin"] == b"!" + samples[0]["bin"][1:]


def test_serial_parallel_and_refreshed_builds_agree(samples, folder, tmp_path):
    rollout(5).save(folder / "t.tdz", compression="deflate")
    write_zip(folder / "u.zip", {"d/é.txt": b"1"})
    build_index(folder)
    numbered_tar(folder / "a.tar", [50])
    indexes = [
        build_index(folder, output=tmp_path / f"{jobs}.sqlite", jobs=jobs) for jobs in (1, 3)
    ]
    contents = [(i.read(slice(None)), in_tree(i)) for i in [*indexes, build_index(folder)]]
    assert len(contents[0][0]) == 37
    assert contents == contents[:1] * 3


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_bad_shard_leaves_the_old_index(jobs, samples, folder):
    path = build_index(folder).path
    before = path.read_bytes()
    for name in ("s-3.tar", "s-4.tar"):
        numbered_tar(folder / name, range(5))
    os.truncate(folder / "s-3.tar", 3000)
    with pytest.raises(TdfsError, match=r"s-3\.tar: at offset \d+: truncated"):
        build_index(folder, jobs=jobs)
    assert path.read_bytes() == before


@pytest.mark.slow
def test_skipped_shards_are_recorded_and_never_forgotten(samples, folder):
    intact = (folder / "s-1.tar").read_bytes()
    os.truncate(folder / "s-1.tar", 3000)
    for report in (tdfs("index", folder, "--on-error", "skip").err, tdfs("info", folder).out):
        assert "1 shard skipped" in report
        assert "s-1.tar: at offset" in report
    with pytest.warns(TdfsWarning, match=r"s-1\.tar"):
        assert Index(folder).read(slice(None)) == samples[:10] + samples[20:]
    assert not Indexer(folder).update().is_new
    assert "truncated" in tdfs("index", folder, "--on-error", "fail", status=1).err
    (folder / "s-1.tar").write_bytes(intact)
    assert len(Index(folder)) == 30


@pytest.mark.slow
def test_eight_processes_at_once_get_one_build(folder):
    numbered_tars(folder, 8, 300)
    command = [sys.executable, "-m", "tdfs", "index", folder]
    jobs = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(8)
    ]
    reports = [job.communicate()[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0] * 8
    assert sum(b"scanned 8 shards" in report for report in reports) == 1
    assert sum(b"unchanged" in report for report in reports) == 7


KILLED_BUILD = """
    import os, sys, time, tdfs

    def progress(done, total):
        if done == 2:
            time.sleep(1.1)
        if done == int(sys.argv[2]):
            os.kill(os.getpid(), 9)

    tdfs.build_index(sys.argv[1], progress=progress, jobs=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("killed_at", "most_rescanned"), [(0, 6), (4, 3), (6, 3)])
def test_a_killed_build_is_taken_over(killed_at, most_rescanned, folder):
    expected = numbered_tars(folder, 6, 5)
    python(KILLED_BUILD, folder, killed_at, check=False)
    assert not (folder / "tdfs.sqlite").exists()
    assert Indexer(folder).update().scanned <= most_rescanned
    assert Index(folder).read(slice(None)) == expected
    assert len(list((folder / ".tdfs").iterdir())) == 1


@pytest.mark.slow
def test_ctrl_c_stops_a_parallel_build_cleanly(folder):
    numbered_tar(folder / "0.tar", range(3000))
    for shard in range(1, 400):
        (folder / f"{shard}.tar").hardlink_to(folder / "0.tar")
    command = [sys.executable, "-m", "tdfs", "index", folder, "-j2"]
    job = subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True)
    wait_until(lambda: any(p.stat().st_size for p in folder.glob(".tdfs/*draft*/index")))
    os.killpg(job.pid, signal.SIGINT)
    assert b"Traceback" not in job.communicate(timeout=20)[1]
    assert job.returncode == 130
    assert not list(folder.glob("tdfs.sqlite")) + list(folder.glob(".tdfs/*.lock"))


def test_a_full_disk_leaves_the_old_index(samples, folder):
    path = build_index(folder).path
    numbered_tar(folder / "s-3.tar", [30])
    code = """
        import resource, signal, sys, tdfs
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            tdfs.build_index(sys.argv[1])
        except tdfs.TdfsError as error:
            print(error)
    """
    assert "tdfs.sqlite: cannot write the index" in python(code, folder)
    assert Index(path).read(slice(None)) == samples
    assert not list(folder.glob(".tdfs/*draft*"))


def test_a_damaged_index_is_named_or_rebuilt(samples, folder):
    path = build_index(folder).path
    os.truncate(path, 5000)
    with pytest.raises(TdfsError, match=r"tdfs\.sqlite: the index is damaged"):
        Index(path)
    with pytest.warns(TdfsWarning, match="built afresh"):
        assert Index(folder).read(slice(None)) == samples
