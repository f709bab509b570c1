"""`ShardWriter(append=True)`."""

import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import TensorDict

from tdfs import Index, IndexedShardDataset, ShardWriter
from tests.support.tools import python

each_suffix = pytest.mark.parametrize("suffix", [".tar", ".tar.zst", ".tdz"])


def append(pattern, numbers, max_samples=2):
    with ShardWriter(pattern, append=True, max_samples=max_samples) as writer:
        for number in numbers:
            writer.write({"cls": number})
    return writer


def numbers_in(source):
    return IndexedShardDataset(source, fields=["cls"])[:]["cls"].tolist()


def keys_in(source):
    index = Index(source)
    return [index.locate(number).key for number in range(len(index))]


def names(writer):
    return [path.name.partition(".")[0] for path in writer.paths]


@each_suffix
def test_it_goes_on_from_the_last_number(suffix, tmp_path):
    out = tmp_path / "new"
    first = append(out / f"s-%02d{suffix}", range(3))
    before = [path.read_bytes() for path in first.paths]
    assert append(out / f"s-%02d{suffix}", []).paths == []
    second = append(out / f"s-%02d{suffix}", range(3, 6))
    assert (names(first), names(second)) == (["s-00", "s-01"], ["s-02", "s-03"])
    assert [path.read_bytes() for path in first.paths] == before
    assert numbers_in(second.index) == [3, 4, 5]
    assert numbers_in(out / "tdfs.sqlite") == list(range(6))
    assert len(set(keys_in(out))) == 6


def test_gaps_stay_and_keys_do_not_come_back(folder):
    first = append(folder / "%01d.tar", range(20))
    assert keys_in(folder)[:2] == ["000000000", "000000001"]
    for path in first.paths[:8]:
        path.unlink()
    assert names(append(folder / "%01d.tar", range(20, 40)))[0] == "10"
    assert numbers_in(folder) == list(range(16, 40))
    assert len(set(keys_in(folder))) == 24


def test_what_cannot_be_appended_to(tmp_path):
    with pytest.raises(ValueError, match="needs a number"):
        ShardWriter(tmp_path / "all.tar", append=True)
    with pytest.raises(ValueError, match="append and overwrite"):
        ShardWriter(tmp_path / "%d.tar", append=True, overwrite=True)
    assert not list(tmp_path.glob(".tdfs-writing-*"))


def test_after_a_killed_writer(folder):
    code = """
        import os, sys, tdfs
        if not os.fork():
            writer = tdfs.ShardWriter(sys.argv[1], append=True, max_samples=2)
            for number in range(3):
                writer.write({"cls": number})
            os.kill(os.getpid(), 9)
        print(os.wait()[1])
    """
    assert int(python(code, folder / "%d.tar")) == signal.SIGKILL
    assert list(folder.glob(".tdfs-writing-*/*"))
    append(folder / "%d.tar", [7])
    assert numbers_in(folder) == [0, 1, 7]
    assert not list(folder.glob(".tdfs-writing-*"))


@each_suffix
def test_two_writers_take_turns_and_readers_see_whole_shards(suffix, folder):
    pattern, options = folder / f"%d{suffix}", {"append": True, "max_samples": 2}
    append(pattern, [0, 1])
    with ShardWriter(pattern, **options) as one, ShardWriter(pattern, **options) as other:
        for writer, number in ((one, 4), (other, 2), (other, 3)):
            writer.write({"cls": number})
        assert numbers_in(folder) == [0, 1, 2, 3]
        for writer, number in ((one, 5), (other, 6)):
            writer.write({"cls": number})
        assert numbers_in(folder) == [0, 1, 2, 3, 4, 5]
    assert (names(one), names(other)) == (["2"], ["1", "3"])
    assert len(set(keys_in(folder))) == 7


def test_a_slow_writer_does_not_take_a_number_that_was_cleared_away(folder):
    with ShardWriter(folder / "%d.tar", append=True) as slow:
        slow.write({"cls": 6})
        for path in append(folder / "%d.tar", range(6)).paths[:2]:
            path.unlink()
    assert numbers_in(folder) == [4, 5, 6]


def test_writers_that_come_and_go_at_once_lose_nothing(folder):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: append(folder / "%d.tar", range(n, n + 3), 1), range(0, 36, 3)))
    assert sorted(numbers_in(folder)) == list(range(36))
    assert len(set(keys_in(folder))) == 36
    assert not [name for name in os.listdir(folder) if name.startswith(".tdfs-writing")]


def steps(run, count, marks):
    """The first steps of an episode of five. Every collector counts its episodes alike."""
    done = (torch.arange(count) == 4).byte()
    known = {"episode": torch.full([count], run % 100), ("next", "done"): done}
    return TensorDict({"run": torch.full([count], run), marks: known[marks]}, [count])


def runs_in(folder):
    episodes = IndexedShardDataset(folder, nested=True).episodes()
    return sorted(episodes[number]["run"].tolist() for number in range(len(episodes)))


@pytest.mark.parametrize("suffix", [".tar", ".tdz", ".mds"])
@pytest.mark.parametrize("marks", ["episode", ("next", "done")])
@pytest.mark.parametrize("limit", [{"max_samples": 7}, {"max_bytes": 3000}])
def test_collectors_episodes_stay_whole_and_apart(suffix, marks, limit, folder):
    pattern, lengths = folder / f"%d{suffix}", [5, 5, 5, 5, 3]
    one, other = (ShardWriter(pattern, append=True, **limit) for _ in range(2))
    with one, other, warnings.catch_warnings(action="ignore"):
        for run, count in enumerate(lengths):
            one.extend(steps(run, count, marks))
            for step in steps(100 + run, count, marks):
                other.write(step)
    assert runs_in(folder) == [[n + run] * k for n in (0, 100) for run, k in enumerate(lengths)]


def test_a_collector_does_not_finish_the_episode_of_one_that_stopped(folder):
    for run, count in enumerate([3, 5]):
        with ShardWriter(folder / "%d.tdz", append=True, max_samples=2) as writer:
            writer.extend(steps(run, count, ("next", "done")))
    assert runs_in(folder) == [[0] * 3, [1] * 5]
    assert len(writer.paths) == 3  # alone, it keeps to the limit
