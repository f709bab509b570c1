"""Under `make_loader`, a random crop follows from the seed, the epoch and the sample's place."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from tdfs import ImageDecoder, IndexedShardDataset, make_loader, mix
from tests.support.photos import rulers

pytestmark = pytest.mark.filterwarnings("ignore::tdfs.TdfsWarning")

RANDOM = ImageDecoder(8, crop="random", flip=True)


class OneByOne(IndexedShardDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.fixture
def make(tmp_path):
    def dataset(numbers=range(12), field="png", bad=(), kind=IndexedShardDataset, **options):
        shard = rulers(tmp_path / f"{field}-{numbers}-{len(bad)}.tar", numbers, field, bad)
        return kind(shard, **{"decode": {"png": RANDOM}, **options})

    return dataset


def same(value):
    return value


def crops(batches, field="png"):
    """All samples have one image, so these differ only if their boxes do."""
    return [image.numpy().tobytes() for batch in batches for image in batch[field]]


CHAINS = {
    "plain": lambda make: make(),
    "as_dict": lambda make: make(as_dict=True),
    "where": lambda make: make(range(30)).where("row >= 18"),
    "map": lambda make: make().map(same),
    "map_batches": lambda make: make().map_batches(same),
    "transform": lambda make: make(transform=same),
    "padded": lambda make: make().padded(png=0),
    "mix": lambda make: mix(
        [make(range(2)), mix([make(range(2, 5)), make(range(5, 6))])], length=12
    ),
    "join": lambda make: make(fields=["cls"]).join(make(range(20), fields=["png"])),
    "replace": lambda make: make(bad=(3, 7)).on_error("replace", limit=1),
    "batchwise": lambda make: make(bad=(3,)).map_batches(same).on_error("replace", limit=1),
    "subclass": lambda make: make(range(30), kind=OneByOne).where("row >= 18"),
    "concat": lambda make: ConcatDataset([make(range(5)), make(range(5, 12))]),
    "subset": lambda make: Subset(make(), [0] * 12),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_nothing_but_seed_epoch_and_place_decides(chain, make):
    dataset = CHAINS[chain](make)
    expected = crops(make_loader(make(), batch_size=12))
    assert len(set(expected)) == 12
    for options in ({}, {"threads": 3}, {"shuffle": False}):
        assert crops(make_loader(dataset, batch_size=5, **options)) == expected
    for rank in range(2):
        loader = make_loader(dataset, batch_size=4, num_replicas=2, rank=rank)
        assert crops(loader) == expected[rank::2]


@pytest.mark.slow
@pytest.mark.parametrize("chain", ["plain", "mix", "concat", "replace"])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_the_same_crops(chain, persistent, make):
    dataset = CHAINS[chain](make)
    alone = make_loader(dataset, batch_size=3)
    workers = make_loader(dataset, batch_size=3, num_workers=2, persistent_workers=persistent)
    assert [crops(workers), crops(workers)] == [crops(alone), crops(alone)]
    del (
        workers
    )  # an error's traceback may hold this frame, and torch ends workers slowly in a cycle


@pytest.mark.slow
def test_spawned_workers_give_the_same_crops(make):
    spawned = make_loader(make(), batch_size=3, num_workers=1, multiprocessing_context="spawn")
    assert crops(spawned) == crops(make_loader(make(), batch_size=3))


def test_seeds_and_epochs_differ_and_torch_has_no_say(make):
    loaders = [make_loader(make(), batch_size=4, seed=seed, shuffle=False) for seed in (0, 1)]
    epochs = [crops(loader) for loader in loaders for _ in range(2)]
    assert len({crop for epoch in epochs for crop in epoch}) == 48
    torch.manual_seed(5)
    loaders[1].set_epoch(1)
    assert crops(loaders[1]) == epochs[3]


SCHEMES = {
    "shuffle": {},
    "window": {"window": 1},
    "weights": {"weights": np.eye(12)[0]},  # one sample, again and again
    "buckets": {"bucket_by": np.arange(12) % 3},
    "limit": {"batch_limit": [(np.arange(12) % 2 + 1, 4)]},
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "readers",
    [{}, {"threads": 2}, pytest.param({"num_workers": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_resumed_loader_goes_on_with_the_same_crops(scheme, readers, make):
    dataset, options = make(), {"batch_size": 3, **SCHEMES[scheme]}
    whole, first = (make_loader(dataset, seed=7, **options) for _ in range(2))
    expected = crops(whole) + crops(whole)
    assert len(set(expected)) == 24
    seen = crops(islice(first, 2))
    resumed = make_loader(dataset, **options, **readers)
    resumed.load_state_dict(first.state_dict())
    assert seen + crops(resumed) + crops(resumed) == expected


def test_skipping_a_sample_moves_no_other_crop(make):
    sound = crops(make_loader(make(), batch_size=4, shuffle=False))
    skipping = make(bad=(5,)).on_error("skip")
    assert crops(make_loader(skipping, batch_size=4, shuffle=False)) == sound[:5] + sound[6:]


def test_a_partner_is_cropped_like_its_sample(make):
    masks = make(range(0, 12, 2), "mask.png", fields=["mask.png"], as_dict=True)
    joined = make(as_dict=True).join(masks, how="left")
    pairs = [
        (image, mask)
        for batch in make_loader(joined, batch_size=6)
        for image, mask in zip(batch["png"], batch["mask.png"], strict=True)
        if mask is not None
    ]
    assert [torch.equal(*pair) for pair in pairs] == [True] * 6


def test_a_decoder_that_a_function_calls_follows_the_places_too(make):
    dataset = make(decode=False).map_dict(png=RANDOM)
    expected = crops(make_loader(dataset, batch_size=12))
    assert len(set(expected)) == 12
    assert crops(make_loader(dataset, batch_size=5, threads=2)) == expected


@pytest.mark.parametrize(("steps", "count"), [(3, 10), ({"png": [-1, 0, 1]}, 12)])
def test_the_steps_of_a_slice_share_its_crop(make, steps, count):
    slices = make().episodes(by="shard").slices(steps)
    expected = crops(make_loader(slices, batch_size=4))
    assert len(set(expected)) == count
    assert crops(make_loader(slices, batch_size=3, threads=2)) == expected
    for batch in (slices[:], next(iter(make_loader(slices, batch_size=count)))):
        assert (batch["png"] == batch["png"][:, :1]).all()
        assert len(set(crops([batch]))) == count


def test_elsewhere_crops_follow_torchs_generator(make):
    def drawn(seed):
        torch.manual_seed(seed)
        return crops([dataset[:], {"png": [dataset[0]["png"], dataset[0]["png"]]}])

    dataset = make()
    next(iter(make_loader(dataset, batch_size=2)))  # which must leave no places behind
    assert drawn(0) == drawn(0)
    assert len({*drawn(0), *drawn(1)}) == 28


def test_a_decoder_that_is_not_random_leaves_the_generator_alone(make):
    before = torch.get_rng_state()
    dataset = make(decode={"png": ImageDecoder(8, crop="center")})
    dataset[:], dataset[0], dataset.episodes(by="shard")[0]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_the_workers_of_a_stock_dataloader_differ(make):
    torch.manual_seed(0)
    loader = DataLoader(make(), batch_size=3, num_workers=2)
    assert len({*crops(loader), *crops(loader)}) == 24
