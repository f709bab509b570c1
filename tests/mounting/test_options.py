"""`where`, `allow_other` and `df`, on real mounts."""

import os
import tempfile
from pathlib import Path

import pytest

from tdfs import Index, MountError, QueryError, TdfsWarning, mount
from tdfs.mounting.fuse import bindings
from tests.support.compare import on_disk
from tests.support.shards import write_tar
from tests.support.tools import run, tdfs

NOBODY = 65534


@pytest.mark.usefixtures("each_libfuse")
def test_df_shows_the_size_of_the_shards(samples, folder, mountpoint):
    with mount(folder, mountpoint):
        shown = run("df", "-B1", "--output=size,used,avail", mountpoint).stdout.split()[3:]
    size = sum(shard.stat().st_size for shard in folder.glob("*.tar"))
    assert list(map(int, shown)) == [size, size, 0]


@pytest.mark.slow
def test_where_on_an_attached_column(samples, folder, mountpoint, tmp_path):
    rows = "".join(f"{number:06},{number % 17}\n" for number in range(30))
    (tmp_path / "scores.csv").write_text("key,score\n" + rows)
    Index(folder).attach(tmp_path / "scores.csv")
    tdfs("mount", folder, mountpoint, "--where", "score > 15")
    expected = {f"s-1.tar/000016.{field}": data for field, data in samples[16].items()}
    assert on_disk(mountpoint) == {"s-1.tar": "directory", **expected}


def test_bad_sql_is_named_before_mounting(samples, folder, mountpoint):
    with pytest.raises(QueryError, match="no such column: score"):
        mount(folder, mountpoint, where="score > 1")
    assert not mountpoint.exists()


def test_no_match_is_an_empty_mount_and_a_warning(samples, folder, mountpoint):
    with pytest.warns(TdfsWarning, match="no sample matches"):
        mounted = mount(folder, mountpoint, where="row < 0")
    with mounted:
        assert os.listdir(mounted) == []


@pytest.mark.usefixtures("each_libfuse", "mountpoint")
@pytest.mark.parametrize("watch", [None, True])
@pytest.mark.parametrize("allow_other", [False, True])
@pytest.mark.slow
def test_another_user_reads_as_far_as_modes_allow(allow_other, watch, folder):
    if os.geteuid():
        pytest.skip("only root can become another user")
    write_tar(folder / "a.tar", {"open.txt": {"mode": 0o644}, "private.txt": {"mode": 0o600}})
    with tempfile.TemporaryDirectory() as top:
        Path(top).chmod(0o755)
        with mount(folder, Path(top, "mnt"), allow_other=allow_other, watch=watch) as mounted:
            opened, private = (
                run(
                    "cat",
                    mounted.path / "a.tar" / name,
                    user=NOBODY,
                    group=NOBODY,
                    extra_groups=[],
                    check=False,
                )
                for name in ("open.txt", "private.txt")
            )
    assert (opened.returncode == 0) == allow_other
    assert b"Permission denied" in private.stderr


def test_user_allow_other_is_named_when_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(bindings, "CONFIGURATION", tmp_path / "fuse.conf")
    monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
    bindings.CONFIGURATION.write_text("#user_allow_other\n")
    with pytest.raises(MountError, match="echo user_allow_other"):
        bindings.check_others_allowed()
    bindings.CONFIGURATION.write_text("mount_max = 9\n user_allow_other # for tdfs\n")
    bindings.check_others_allowed()
