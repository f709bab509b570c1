"""Whoever could read an index before it was rewritten can read it after, and nobody else."""

import os
import stat

import pytest

from tdfs import build_index
from tests.support.shards import write_tar


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
@pytest.mark.parametrize("change", ["refresh", "attach"])
def test_every_kept_build_has_the_index_s_permissions(tmp_path, mode, change):
    write_tar(tmp_path / "0.tar", {"0.txt": b"private"})
    index = build_index(tmp_path).attach(columns={"caption": "txt"})
    path = tmp_path / "tdfs.sqlite"
    group = 4321 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    os.chown(path, -1, group)
    path.chmod(mode)
    if change == "refresh":
        write_tar(tmp_path / "1.tar", {"1.txt": b"more"})
        assert len(build_index(tmp_path)) == 2
    else:
        index.attach({"key": ["0"], "score": [1]})
    files = [file.stat() for file in (path, *tmp_path.glob(".tdfs/*.build-*"))]
    assert {(stat.S_IMODE(file.st_mode), file.st_gid) for file in files} == {(mode, group)}
