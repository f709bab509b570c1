"""The example in which one process collects while another trains."""

import pytest
import tensordict

from tests.support.tools import TOP


@pytest.mark.slow
def test_the_trainer_learns_from_shards_as_they_come(folder, monkeypatch):
    monkeypatch.syspath_prepend(TOP / "docs" / "examples")
    import collect_cartpole as example

    epochs = []
    with example.collecting(folder):
        for epoch in example.train(folder):
            epochs.append(epoch)
            if len(epochs) >= 10 and len({epoch.slices for epoch in epochs}) >= 3:
                break
    assert epochs[-1].loss < epochs[0].loss / 5

    totals = [0]
    for shard in sorted(folder.glob("*.tdz")):
        steps = tensordict.load(shard)
        episodes = int(steps["next", "done"].sum())
        totals.append(totals[-1] + len(steps) - episodes * (example.STEPS_IN_A_SLICE - 1))
    counts = [epoch.slices for epoch in epochs]
    assert counts == sorted(counts)
    assert set(counts) <= set(totals)
