"""The daemon's own memory does not grow with the files that it has seen."""

from tdfs.mounting.fuse import operations
from tests.support.compare import node_at


def test_only_recent_paths_are_kept(samples, folder, monkeypatch):
    monkeypatch.setattr(operations, "_MOST_REMEMBERED", 8)
    paths, sizes = operations.Paths(node_at(folder)), {}
    for name, _ in paths.entries(b"/s-0.tar"):
        assert len(paths) <= 8
        if name.endswith(b".bin"):
            sizes[name] = paths[b"/s-0.tar/" + name].size
    assert sizes == {b"%06d.bin" % number: 100 for number in range(10)}
