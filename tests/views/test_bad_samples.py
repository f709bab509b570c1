"""`on_error`."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tdfs import DecodeError, IndexedShardDataset, TdfsWarning, make_loader, mix
from tests.support.shards import numbered_tar, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:.* a bad sample")

BAD = {3, 4, 17}


def written(path, bad, count=30):
    members = {f"{n:06}.cls": b"oops" if n in bad else b"%d" % n for n in range(count)}
    return write_tar(path, members)


@pytest.fixture(params=[False, True], ids=["tensordicts", "dicts"])
def dataset(request, tmp_path):
    return IndexedShardDataset(written(tmp_path / "a.tar", BAD), as_dict=request.param)


class Offered(list):
    def __init__(self, numbers, replacements):
        super().__init__(numbers)
        self.replacements = np.array(replacements)


def test_a_replacement_is_one_whole_sample_of_the_final_view(dataset):
    view = dataset.on_error("replace", limit=1).where("number < 8").with_columns("number")
    with pytest.warns(TdfsWarning, match="replaced a bad sample: .*a.tar: sample '000003'"):
        other = int(view[3]["cls"])
    assert other in set(range(8)) - BAD
    batch = view[[2, 3, 5]]
    assert batch["cls"].tolist() == batch["number"].tolist() == [2, other, 5]
    assert batch["__key__"][1] == f"{other:06}"
    assert [batch["cls"][3] for batch in DataLoader(view, 8, num_workers=1)] == [other]
    for key in ("000003", ["000003", "000002"]):
        with pytest.raises(DecodeError):
            view.get(key)


def test_skipping_shortens_a_batch_but_never_empties_it(dataset):
    view = dataset.on_error("skip", limit=1)
    assert view[2:6]["cls"].tolist() == [2, 5]
    assert len(view[[3, 4]]["cls"]) == 2
    assert [int(sample["cls"]) for sample in view] == sorted(set(range(30)) - BAD)
    assert sum(len(batch["cls"]) for batch in make_loader(view, batch_size=10)) == 27
    with pytest.raises(DecodeError):
        view[3]


def test_replacements_are_tried_in_order_and_then_the_batchs_own(dataset):
    view = dataset.on_error("replace", limit=1)
    batch = Offered([3, 4, 9], [[17, 20, 21], [17, -1, -1], [25, 26, 27]])
    first, second, third = (int(sample["cls"]) for sample in view.__getitems__(batch))
    assert (first, third) == (20, 9)
    assert second in (20, 9)
    with pytest.raises(DecodeError, match="'000003'"):
        view.__getitems__(Offered([3], [[4, -1]]))


def test_a_replacement_is_from_its_bucket(dataset):
    view = dataset.on_error("replace", limit=1).with_columns(bucket=np.arange(30) % 3)
    batches = list(make_loader(view, batch_size=5, bucket_by="bucket"))
    assert [len(batch["cls"]) for batch in batches] == [5] * 6
    assert [len(set((batch["cls"] % 3).tolist())) for batch in batches] == [1] * 6


def test_steps_on_batches_see_the_mended_batch(dataset):
    view = dataset.map_batches(lambda b: {"size": b["cls"] * 0 + len(b["cls"])})
    assert view.on_error("skip", limit=1)[2:7]["size"].tolist() == [3, 3, 3]


def test_it_covers_both_sides_of_a_join_and_a_mix(dataset, tmp_path):
    numbered_tar(tmp_path / "sound.tar", range(30))
    sound, skipping = IndexedShardDataset(tmp_path / "sound.tar"), dataset.on_error("skip", limit=1)
    assert sound.join(skipping, prefix="r_")[2:6]["r_cls"].tolist() == [2, 5]
    loader = make_loader(mix([skipping, dataset]), batch_size=60)
    assert [len(batch["cls"]) for _ in range(2) for batch in loader] == [54, 54]
    with pytest.raises(ValueError, match="both 'replace' and 'skip'"):
        mix([skipping, dataset.on_error("replace")])


def test_only_decode_errors_are_covered(dataset):
    def refuse(sample):
        if sample["cls"] == 1:
            raise DecodeError("too dark")
        return {"inverse": 1 // int(sample["cls"])}

    view = dataset.on_error("skip").map(refuse)
    with pytest.warns(TdfsWarning, match="a.tar: sample '000001': too dark"):
        assert view[[1, 2]]["__key__"] == ["000002"]
    with pytest.raises(ZeroDivisionError):
        view[[1, 0]]


def test_the_limit_has_room_for_a_few_and_grows_with_what_is_read(tmp_path):
    dataset = IndexedShardDataset(written(tmp_path / "a.tar", range(20), 220))
    with pytest.raises(DecodeError, match=r"9 of the 9 samples .* limit=0.1"):
        dataset.on_error("skip", limit=0.1)[:]
    assert len(dataset.on_error("skip", limit=0.1)[::-1]) == 200
    with pytest.raises(DecodeError):
        dataset.on_error("skip", limit=0)[19:]
    with pytest.raises(DecodeError):
        dataset.select(range(20)).on_error("replace", limit=1)[0]


def test_a_sound_batch_is_decoded_once(tmp_path):
    seen = []
    dataset = IndexedShardDataset(written(tmp_path / "b.tar", ()), decode={"cls": seen.append})
    dataset.on_error("replace")[[0, 1, 2]]
    assert seen == [b"0", b"1", b"2"]


@pytest.mark.parametrize(
    ("action", "limit"), [("ignore", 0), ("skip", -1), ("skip", 5), ("skip", np.nan)]
)
def test_bad_options_are_refused(action, limit, dataset):
    with pytest.raises(ValueError, match=r"on_error takes|limit"):
        dataset.on_error(action, limit=limit)
