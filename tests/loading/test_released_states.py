"""Loader states that 053df60 saved resume with the samples and the crops that it went on to give.

`released-states.json` is what `recorded` gave at that commit, for each of `CHAINS`.
"""

import json

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

from tdfs import ImageDecoder, IndexedShardDataset, make_loader, mix
from tests.support.shards import write_tar
from tests.support.tools import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::tdfs.TdfsWarning")

BLACK_THEN_WHITE = b"P6 2 1 255 " + bytes([0, 0, 0, 255, 255, 255])
FLIP = ImageDecoder(flip=True)


def shards(folder, **options):
    """36 steps in 3 shards, as episodes of 5. Step 7 has a label that will not decode."""
    for shard in range(3):
        members = {}
        for n in range(12 * shard, 12 * shard + 12):
            fields = {"n.cls": b"%d" % n, "ep.cls": b"%d" % (n // 5), "ppm": BLACK_THEN_WHITE}
            fields["y.cls"] = b"seven" if n == 7 else b"0"
            members |= {f"{n:02}.{name}": value for name, value in fields.items()}
        if not (folder / f"{shard}.tar").exists():
            write_tar(folder / f"{shard}.tar", members)
    usual = {"fields": ["n.cls", "ppm"], "decode": {"ppm": FLIP}, "as_dict": True}
    return IndexedShardDataset(folder, **usual | options)


def episodes(make):
    return make().episodes(by="ep.cls")


CHAINS = {
    "plain": (lambda make: make(), {}),
    "window": (lambda make: make().where("row > 1"), {"window": 2}),
    "ranks": (lambda make: make().exclude(["03"]), {"num_replicas": 2, "rank": 1}),
    "weights": (lambda make: make(), {"weights": np.arange(36.0)}),
    "buckets": (lambda make: make(), {"bucket_by": "shard", "batch_limit": {"row": 30}}),
    "split": (lambda make: make().split(a=0.8, b=0.2)["a"].split(a=0.7, b=0.3, seed=1)["a"], {}),
    "split by": (lambda make: make().rename(ppm="ppm").split(a=0.6, b=0.4, by="row")["a"], {}),
    "function": (lambda make: make(decode={"ppm": bytes}).map_dict(ppm=FLIP), {}),
    "join": (lambda make: make(fields=["n.cls"]).join(make(fields=["ppm"]).where("row % 3")), {}),
    "mix": (lambda make: mix([make().where("row < 2"), make()], weights=[2, 1], length=20), {}),
    "torch": (lambda make: ConcatDataset([Subset(make(), [5, 1, 9]), make().where("row > 7")]), {}),
    "replace": (lambda make: make(fields=None).on_error("replace", limit=1), {}),
    "episodes": (lambda make: episodes(make).split(a=0.9, b=0.1)["a"], {"collate_fn": list}),
    "slices": (lambda make: episodes(make).exclude([1]).slices(3), {"window": 1}),
    "offsets": (lambda make: episodes(make).slices({"ppm": [0, 1]}).where("row > 3"), {}),
}


def loader_of(name, folder):
    chain, options = CHAINS[name]
    return make_loader(chain(lambda **own: shards(folder, **own)), batch_size=4, seed=3, **options)


def seen(batches):
    """Each step's number, and whether its image is flipped."""
    parts = [part for batch in batches for part in (batch if type(batch) is list else [batch])]
    numbers = [n for part in parts for n in part["n.cls"].flatten().tolist()]
    flips = [int(x > 0) for part in parts for x in part["ppm"][..., 0, 0, 0].flatten().tolist()]
    return {"numbers": " ".join(map(str, numbers)), "flips": "".join(map(str, flips))}


def recorded(name, folder):
    loader = loader_of(name, folder)
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches)
    return {"state": loader.state_dict(), **seen(batches)}


@pytest.mark.parametrize("name", CHAINS)
def test_a_released_state_resumes_and_is_saved_alike(name, tmp_path):
    released = json.loads((FIXTURES / "released-states.json").read_text())[name]
    loader = loader_of(name, tmp_path)
    loader.load_state_dict(released["state"])
    assert {"state": released["state"], **seen(loader)} == released == recorded(name, tmp_path)
