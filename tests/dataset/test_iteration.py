"""A loop over samples or batches ends at their end, and never at an error of the user's."""

import pytest
from torch.utils.data import DataLoader

from tdfs import IndexedShardDataset, make_loader, mix

pytestmark = pytest.mark.usefixtures("samples")


def failing_datasets(folder, error):
    def check(value):
        if (value == 13).any():
            raise error
        return value

    class Subclass(IndexedShardDataset):
        def __getitem__(self, index):
            return check(super().__getitem__(index)["cls"])

    class Foreign(list):
        def __getitems__(self, indices):
            return [check(self[index]["cls"]) for index in indices]

    dataset = IndexedShardDataset(folder)
    mapped = dataset.map(lambda sample: check(sample["cls"]))
    return [
        IndexedShardDataset(folder, transform=lambda sample: check(sample["cls"])),
        mapped.where("row > 0"),
        dataset.map_dict(cls=check).to_tuple("cls"),
        dataset.map_batches(lambda batch: check(batch["cls"])),
        Subclass(folder),
        Subclass(folder).where("row > 0"),
        mix([mapped]),
        mix([Foreign(dataset)]),
    ]


@pytest.mark.parametrize("iterate", [iter, reversed, lambda dataset: DataLoader(dataset, 4)])
@pytest.mark.parametrize(("raised", "seen"), [(IndexError,) * 2, (StopIteration, RuntimeError)])
def test_an_error_does_not_pass_for_the_end(iterate, raised, seen, folder):
    for dataset in failing_datasets(folder, raised):
        with pytest.raises(seen):
            list(iterate(dataset))


def test_loops_give_every_sample(folder):
    view = IndexedShardDataset(folder).map(lambda sample: int(sample["cls"]))
    assert list(view) == list(reversed(view))[::-1] == list(range(30))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_from_a_collate_fn_does_not_end_the_epoch(workers, folder):
    def first_small(samples):
        return next(sample for sample in samples if sample["cls"] < 28)

    options = {"batch_size": 4, "shuffle": False, "num_workers": workers, "collate_fn": first_small}
    loader = make_loader(IndexedShardDataset(folder), **options)
    with pytest.raises(RuntimeError, match=r"StopIteration .* 2 samples"):
        list(loader)
    assert loader.epoch == 0
    assert len(list(make_loader(loader.dataset, drop_last=True, **options))) == 7


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [KeyError, StopIteration])
@pytest.mark.slow
def test_an_error_from_a_transform_names_its_sample_in_a_loader(kind, workers, folder):
    loader = DataLoader(failing_datasets(folder, kind)[0], 30, num_workers=workers)
    with pytest.raises((KeyError, RuntimeError), match=r"transform, on s-1\.tar: sample '000013'"):
        list(loader)
