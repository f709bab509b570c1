"""Which epoch a loader reads when it is cycled or refreshed, or has a mix inside its dataset."""

import json
from itertools import chain, islice, repeat

import pytest
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from tdfs import CheckpointError, IndexedShardDataset, ShardSampler, make_loader, mix
from tests.support.shards import numbered_tars


def numbers(batches):
    return [number for batch in batches for number in batch.tolist()]


@pytest.mark.parametrize("taken", range(1, 10))
@pytest.mark.parametrize("by_its_own_epoch", [False, True])
def test_a_cycled_loader_resumes(taken, by_its_own_epoch):
    def cycled(loader, epoch):
        loader.set_epoch(epoch)
        return chain.from_iterable(repeat(loader))

    loader, resumed = (make_loader(range(11), batch_size=4) for _ in range(2))
    batches = cycled(loader, 2)
    list(islice(batches, taken))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    rest = cycled(resumed, resumed.epoch if by_its_own_epoch else 2)
    assert numbers(islice(rest, 5)) == numbers(islice(batches, 5))
    assert resumed.epoch == loader.epoch


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("taken", "then"), [(None, 3), (None, 0), (1, 2), (2, 3), (3, 3), (1, 7)])
def test_torchdata_resumes_into_the_epoch_that_is_set(taken, then, drop_last, workers):
    def make(epoch, workers=workers):
        sampler = ShardSampler(range(20), num_replicas=2, rank=1)
        sampler.set_epoch(epoch)
        return StatefulDataLoader(
            range(20), 4, sampler=sampler, drop_last=drop_last, num_workers=workers
        )

    loader, resumed = make(2), make(then)
    before = numbers(islice(loader, taken))
    resumed.load_state_dict(loader.state_dict())
    assert (before if then == 2 else []) + numbers(resumed) == numbers(make(then, 0))


class Wrapper(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda mixed: ConcatDataset([[-1] * 3, mixed]),
        lambda mixed: ConcatDataset([[-1], ConcatDataset([[-1], mixed, [-1]])]),
        lambda mixed: mix([ConcatDataset([[-1] * 3, mixed])]),
        Wrapper,
    ],
)
def test_a_mix_goes_on_inside_another_dataset(wrap, workers):
    loader = make_loader(wrap(mix([range(30)], length=10)), batch_size=4, num_workers=workers)
    seen = numbers(chain(loader, loader, loader))
    assert sorted(number for number in seen if number >= 0) == list(range(30))


def test_a_subset_of_a_mix_keeps_its_samples():
    loader = make_loader(Subset(mix([range(30)], length=10), range(5)), batch_size=4)
    assert sorted(numbers(loader)) == sorted(numbers(loader))


def test_a_refreshed_loader_goes_on(tmp_path):
    def keys(batches):
        return [key for batch in batches for key in batch["__key__"]]

    numbered_tars(tmp_path, 3, 10, size=1)
    first, _, last = sorted(tmp_path.glob("*.tar"))
    for shard in (first, last):
        shard.rename(shard.with_name(f".{shard.name}"))
    loader = make_loader(IndexedShardDataset(tmp_path), batch_size=4, seed=7)
    keys(loader)
    begun = keys(islice(loader, 1))

    last.with_name(f".{last.name}").rename(last)
    loader = loader.refreshed()
    assert len({*begun, *keys(loader)}) == 10
    unfinished = loader.refreshed()
    next(iter(unfinished))

    first.with_name(f".{first.name}").rename(first)
    expected = make_loader(IndexedShardDataset(tmp_path), batch_size=4, seed=7)
    expected.set_epoch(2)
    assert keys(loader.refreshed()) == keys(expected)
    with pytest.raises(CheckpointError, match="--order arrival"):
        unfinished.refreshed()
