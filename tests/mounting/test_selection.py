"""The tree of some samples."""

import pytest

from indexer import matching, open_shards
from tdfs import Index, build_index
from tdfs.mounting.tree import Tree
from tdfs.mounting.tree.nodes import Directory
from tests.support.compare import in_tree
from tests.support.shards import (
    DIRECTORY,
    copy_case,
    hardlink,
    numbered_tar,
    rollout,
    symlink,
    write_tar,
    write_zip,
)


def tree_of(source, where, view="raw"):
    index = Index(source)
    return Tree(index, view, matching(open_shards(index).catalog, where))


def files_in(directory, prefix=""):
    """Fails on a folder that is empty, or an entry that is listed but not found."""
    found = {}
    for name, _ in directory.children():
        node = directory.child(name)
        if isinstance(node, Directory):
            below = files_in(node, f"{prefix}{name}/")
            assert below
            found |= below
        else:
            found[prefix + name] = node.read(0, node.size)
    return found


def files(source, where, view="raw"):
    return files_in(tree_of(source, where, view).top)


@pytest.mark.parametrize(("name", "write"), [("a.tar", write_tar), ("a.zip", write_zip)])
def test_only_their_files_and_the_folders_above_them(name, write, folder):
    members = {"x/y/1.cls": b"1", "x/y/1.txt": b"a", "x/y/2.cls": b"2", "x/z/3.cls": b"3"}
    write(folder / name, members | {"README": b"no sample", "x/y/.hidden": b""})
    write_tar(folder / "other" / "b.tar", {"4.cls": b"4", "empty": DIRECTORY})
    tree = tree_of(folder, "key = 'x/y/1'")
    assert files_in(tree.top) == {f"{name}/x/y/1.cls": b"1", f"{name}/x/y/1.txt": b"a"}
    assert tree.size == (folder / name).stat().st_size
    for path in ["other", f"{name}/README", f"{name}/x/z", f"{name}/x/y/2.cls"]:
        with pytest.raises(OSError, match="No such file"):
            tree.find(path)


def test_in_merged_the_last_chosen_sample_wins(folder):
    for number in "123":
        write_tar(folder / f"{number}.tar", {"d/a.txt": number.encode(), f"{number}/b.txt": b""})
    assert files(folder, "shard < '3' AND key = 'd/a'", "merged") == {"d/a.txt": b"2"}


@pytest.mark.slow
def test_samples_keep_their_numbers(folder):
    expected = numbered_tar(folder / "a.tar", range(1003))[1001]
    assert files(folder, "row = 1001", "samples") == {
        f"1000/1001/{n}": b for n, b in expected.items()
    }


def test_a_link_works_though_its_target_is_left_out(folder):
    write_tar(
        folder / "a.tar", {"a.txt": b"1", "b.txt": symlink("a.txt"), "b.cls": hardlink("a.txt")}
    )
    assert files(folder, "key = 'b'") == {"a.tar/b.txt": b"1", "a.tar/b.cls": b"1"}


def test_samples_that_a_pattern_gathers(folder):
    members = {f"{kind}/{n}.txt": f"{kind}{n}".encode() for kind in ("in", "out") for n in (1, 2)}
    write_tar(
        folder / "a.tar",
        members | {"in/3.txt": symlink("1.txt"), "out/3.txt": hardlink("out/1.txt"), "in.txt": b""},
    )
    index = build_index(folder, key=r"(?P<field>in|out)/(?P<key>.+)\.")
    assert files(index, "key = '1'", "merged") == {"in/1.txt": b"in1", "out/1.txt": b"out1"}
    assert files(index, "key = '3'", "merged") == {"in/3.txt": b"in1", "out/3.txt": b"out1"}


def test_nested_archives(folder, tmp_path):
    inner = {n: write_tar(tmp_path / n, {f"{n}.txt": n.encode()}).read_bytes() for n in "ab"}
    write_tar(folder / "o.tar", {"p/a.tar": inner["a"], "q/b.tar": inner["b"], "c.txt": b"c"})
    index = build_index(folder, recursive=True)
    assert files(index, "key = 'a'") == {"o.tar/p/a.tar/a.txt": b"a"}
    assert files(index, "key IN ('a', 'c')", "merged") == {"a.txt": b"a", "c.txt": b"c"}


def test_a_tensordict_shard_is_whole_if_any_row_is_chosen(folder):
    rollout(3).save(folder / "a.tdz")
    rollout(3, 3).save(folder / "b.tdz")
    whole = {p: b for p, b in in_tree(folder).items() if p.startswith("b") and b != "directory"}
    assert files(folder, "number = 4", "shards") == whole
    assert {path[:4] for path in files(folder, "number = 4", "samples")} == {"0/4/"}


@pytest.mark.parametrize("view", ["shards", "merged"])
def test_rows_of_an_mds_shard(view, folder):
    copy_case("zstd", folder)
    everything = in_tree(folder, view=view).items()
    expected = {p: b for p, b in everything if b != "directory" and p.split("/")[-2] == "1"}
    assert expected
    assert files(folder, "row = 1", view) == expected
