"""An episode is found once, and is in one part."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensordict import TensorDict

from tdfs import IndexedShardDataset, QueryError, build_index
from tests.episodes.rollouts import rollout, save


def table(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({k.replace("__", "."): v for k, v in columns.items()}), path)
    return path.parent


def marked(count, mark, first=0):
    """Episodes of four steps, with TorchRL's id, another id, or only an end."""
    data = rollout([4] * count, first)
    ids = data.pop("collector")["traj_ids"]
    return data if mark == "end" else data.set(mark, ids)


def parts(episodes, **options):
    views = episodes.split(train=0.5, val=0.5, **options).values()
    train, val = ({int(sample["uid"][0]) // 1000 for sample in view} for view in views)
    assert train
    assert val
    assert not train & val
    return train, val


each_mark = pytest.mark.parametrize("mark", [("collector", "traj_ids"), "episode", "end"])


@each_mark
def test_a_filter_moves_no_episode(folder, mark):
    save(folder, marked(30, mark).split(50))
    dataset = IndexedShardDataset(build_index(folder, columns={"step": "t"}))
    expected = parts(dataset.episodes())
    for condition in ("step <> 1", "step IN (1, 3)", "step < 3"):
        assert parts(dataset.where(condition).episodes()) == expected
    pieces = dataset.where("step <> 1").episodes()
    assert parts(pieces.slices(1)) == expected
    assert parts(pieces, by="key") == parts(dataset.episodes(), by="key")


@each_mark
def test_saving_more_moves_no_episode_and_a_rename_is_refused(folder, mark):
    episodes = IndexedShardDataset(save(folder, [marked(20, mark)])).episodes()
    train, (before, _) = episodes.split(train=0.5, val=0.5)["train"], parts(episodes)
    save(folder, [marked(30, mark)])
    train = train.refreshed()
    after = {int(episode["uid"][0]) // 1000 for episode in train}
    assert after & set(range(20)) == before
    (folder / "part-000.tdz").rename(folder / "new.tdz")
    if isinstance(mark, tuple):
        assert len(train.refreshed()) == len(after)
    else:
        with pytest.raises(QueryError, match="into or out of"):
            train.refreshed()


def test_the_pieces_in_a_collectors_batches_are_in_one_part(folder):
    lanes = torch.stack([rollout([6] * 4, 4 * lane) for lane in range(5)])
    dataset = IndexedShardDataset(save(folder, lanes.split(4, dim=1)))
    assert sum(map(len, parts(dataset.episodes()))) == 20
    with pytest.raises(QueryError, match=r"episodes\(\).split"):
        dataset.split(train=0.5, val=0.5)


@pytest.mark.parametrize("has_id", [False, True])
def test_files_of_one_name_and_one_episode_are_split(folder, has_id):
    for number in range(12):
        (folder / str(number)).mkdir()
        data = marked(1, "end", number)
        save(folder / str(number), [data.set("episode", data["t"] * 0) if has_id else data])
    assert sum(map(len, parts(IndexedShardDataset(folder).episodes()))) == 12


def test_only_samples_that_are_whole_episodes_are_split_as_they_are(folder):
    whole = table(folder / "a/0.parquet", episode_index=[0, 1], next__done=[[0, 1], [0, 0, 1]])
    wide = save(folder, [rollout([3, 3]).reshape(2, 3)]) / "part-000.tdz"
    for source in (whole, table(folder / "b/0.parquet", episode=["a", "b"]), wide):
        assert len(IndexedShardDataset(source).split(all=1)["all"]) == 2
    for name, values in ("episode_index", [0, 1, 0]), ("next__done", [False, True]):
        with pytest.raises(QueryError, match=r"episodes\(\).split"):
            IndexedShardDataset(table(folder / name / "0.parquet", **{name: values})).split(all=1)


@pytest.mark.parametrize("nested", [False, True])
def test_an_end_that_stays_true_counts_once_under_one_id(folder, nested):
    table(folder / "0.parquet", episode_index=[0] * 5 + [1], next__done=[0, 1, 1, 0, 1, 1])
    dataset = IndexedShardDataset(folder, nested=nested)
    assert dataset.episodes().lengths.tolist() == [3, 2, 1]
    assert dataset.episodes(end=("next", "done")).lengths.tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("second", "more"),
    [("b/0", {}), ("a/1", {"frame_index": [0, 1]}), ("a/1", {"next__done": [False, True]})],
)
def test_two_recordings_of_one_id_are_two_episodes(folder, second, more):
    paths = [folder / f"{name}.parquet" for name in ("a/0", second)]
    for number, path in enumerate(paths):
        table(path, episode_index=[0, 0], x=[number] * 2, **more)
    assert IndexedShardDataset(paths).episodes().lengths.tolist() == [2, 2]


def test_an_id_that_comes_back_needs_an_option(folder):
    dataset = IndexedShardDataset(table(folder / "0.parquet", episode=[0, 0, 1, 0]))
    with pytest.raises(QueryError, match=r"0\.parquet.*by=.*end="):
        dataset.episodes()
    assert dataset.episodes(by="episode").lengths.tolist() == [2, 1, 1]


def test_a_buffers_transform_applies_to_a_key(folder):
    torchrl = pytest.importorskip("torchrl.data")
    storage = IndexedShardDataset(save(folder, [TensorDict(x=[1, 2], batch_size=[2])])).as_storage()
    buffer = torchrl.ReplayBuffer(storage=storage, transform=lambda data: data * 10)
    assert buffer["x"].tolist() == buffer[:]["x"].tolist() == [10, 20]
    assert storage[:]["x"].tolist() == [1, 2]
