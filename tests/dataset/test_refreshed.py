"""`refreshed()` must give what the same lines of code would give now."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from indexer import Build, latest_build
from tdfs import IndexedShardDataset, QueryError, StaleIndexError, build_index, mix
from tests.support.compare import plain
from tests.support.shards import numbered_tar, write_samples
from tests.support.tools import torchrun


def doubled(sample):
    sample["cls"] = sample["cls"] * 2
    return sample


CHAINS = {
    "itself": lambda ds: ds,
    "where": lambda ds: ds.where("n % 2 = ?", 1),
    "split": lambda ds: ds.where("n > 3").split(a=0.5, b=0.5, seed=3)["b"],
    "map": lambda ds: ds.map(doubled),
    "keys": lambda ds: ds.exclude(key for key in ["000001", "000004"]),
    "columns": lambda ds: ds.with_columns("n"),
    "join": lambda ds: ds.join(ds.where("n % 3 = 0"), prefix="right"),
    "concatenation": lambda ds: mix([ds + ds]),
    "mix": lambda ds: mix([ds.where("n < 10"), ds.where("n >= 10")], seed=1),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_the_chain_is_made_again_over_the_new_shards(samples, folder, chain):
    build_index(folder, columns={"n": "cls"})
    view = chain(IndexedShardDataset(folder))
    before = plain(view[:])
    for shard in (3, 4):
        numbered_tar(folder / f"s-{shard}.tar", range(10 * shard, 10 * shard + 10))
        older, view = view, pickle.loads(pickle.dumps(view)).refreshed()
        assert len(view) > len(older)
        assert plain(view[:]) == plain(chain(IndexedShardDataset(folder))[:])
        assert plain(older[:]) == before
        before = plain(view[:])


@pytest.mark.parametrize(
    "chain",
    [
        lambda ds: ds.select([1, 2]),
        lambda ds: mix([Subset(ds, [1, 2])]),
        lambda ds: ds.exclude(np.arange(30) < 5).where("size > 0"),
        lambda ds: ds.with_columns(score=np.zeros(30)),
    ],
)
def test_a_view_from_an_array_says_that_it_cannot_be_refreshed(samples, folder, chain):
    with pytest.raises(QueryError, match="cannot be refreshed"):
        chain(IndexedShardDataset(folder)).refreshed()


@pytest.mark.parametrize("source", ["shards", "shards/s-*.tar", "own.sqlite"])
def test_a_relative_source_is_found_from_any_folder(samples, folder, monkeypatch, source):
    monkeypatch.chdir(folder.parent)
    is_own = source == "own.sqlite"
    dataset = IndexedShardDataset(build_index("shards", output=source) if is_own else source)
    monkeypatch.chdir("/")
    numbered_tar(folder / "s-3.tar", [30])
    assert dataset.refreshed()[:]["cls"].tolist() == list(range(31))


def test_the_working_directory_and_links_keep_their_meaning(tmp_path, monkeypatch):
    top = tmp_path / "run[1]"
    numbered_tar(top / "v1" / "a.tar", [1])
    numbered_tar(top / "v2" / "a.tar", [1, 2, 3])
    (top / "now").symlink_to("v1")
    monkeypatch.chdir(top)
    by_glob, by_link = IndexedShardDataset("v1/*.tar"), IndexedShardDataset("now")
    numbered_tar(top / "v1" / "b.tar", [2])
    (top / "now").unlink()
    (top / "now").symlink_to("v2")
    assert (len(by_glob.refreshed()), len(by_link.refreshed())) == (2, 3)


def test_arguments_are_kept_as_they_were(samples, folder):
    least, fields = torch.tensor(5), ["cls"]
    view = IndexedShardDataset(folder).where("number >= ?", least).to_tuple(fields)
    least += 10
    fields[0] = "bin"
    assert view.refreshed()[:][0].tolist() == list(range(5, 30))


def test_a_wrapper_in_a_mix_stays(samples, folder):
    class Wrapper:
        inner = IndexedShardDataset(folder)

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return "wrapped"

    assert mix([Wrapper()]).refreshed()[0] == "wrapped"


def test_a_machine_with_an_index_of_its_own_takes_the_order_of_rank_zero(folder, tmp_path):
    numbered_tar(folder / "a.tar", [0])
    first, second = (build_index(folder, output=tmp_path / n, order="arrival") for n in "01")
    numbered_tar(folder / "c.tar", [2])
    latest_build(second)
    numbered_tar(folder / "b.tar", [1])
    build = Build.of(latest_build(first))._replace(path=tmp_path / "not here")
    assert IndexedShardDataset(build.matching(second))[:]["cls"].tolist() == [0, 1, 2]


def test_a_new_class_that_moves_the_labels_is_refused(folder):
    write_samples(folder / "a.tar", [{"__key__": "dog/1", "txt": b"x"}])
    dataset = IndexedShardDataset(folder, labels="folder")
    assert dataset.classes == ["dog"]
    write_samples(folder / "b.tar", [{"__key__": "cat/1", "txt": b"x"}])
    with pytest.raises(QueryError, match="classes have changed"):
        dataset.refreshed()


@pytest.mark.slow
def test_every_rank_gets_the_build_of_rank_zero(samples, folder, tmp_path):
    numbered_tar(tmp_path / "early.tar", [30])
    numbered_tar(tmp_path / "late.tar", [31])
    code = """
        import json, os, pathlib, shutil
        import torch.distributed as dist
        import tdfs

        dist.init_process_group("gloo")
        dataset = tdfs.IndexedShardDataset("shards")
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.copy("early.tar", "shards/t.tar")
        else:  # a shard arrives, and is indexed, between the two ranks' calls
            while len(tdfs.Index("shards/tdfs.sqlite")) == 30:
                pass
            shutil.copy("late.tar", "shards/u.tar")
            tdfs.build_index("shards")
        seen = dataset.refreshed()[:]["cls"].tolist()
        pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(seen))
        try:
            tdfs.IndexedShardDataset(["early.tar", "late.tar"][dist.get_rank()]).refreshed()
        except tdfs.SourceError as error:
            pathlib.Path(f"{dist.get_rank()}.error").write_text(str(error))
        dist.barrier()
    """
    torchrun(2, code, tmp_path)
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == list(range(31))
        assert "same source" in (tmp_path / f"{rank}.error").read_text()


@pytest.mark.parametrize("other", [{"exclude": "train"}, {"exclude": []}, {"columns": {}}])
def test_a_dataset_keeps_its_options_whatever_another_job_does(other, folder):
    numbered_tar(folder / "train" / "0.tar", [0, 1])
    numbered_tar(folder / "val" / "0.tar", [8, 9])
    index = build_index(folder, exclude="val", columns={"n": "cls"})
    index = index.attach({"key": ["000000", "000001"], "score": [5, 6]})
    train, by_file = IndexedShardDataset(index), IndexedShardDataset(index.path)
    theirs = len(build_index(folder, **other))
    for number in (2, 3):
        numbered_tar(folder / "train" / f"{number}.tar", [number])
        train = train.refreshed()
        assert train.column("n").tolist() == list(range(number + 1))
        assert train.column("score").tolist()[:2] == [5, 6]
    assert len(IndexedShardDataset(index.path, split="all")) == theirs
    for change in (by_file.refreshed, lambda: index.attach(columns={"m": "cls"})):
        with pytest.raises(StaleIndexError, match="other options"):
            change()
