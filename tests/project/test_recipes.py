"""The recipe that is a whole job. test_docs.py runs the others."""

import json

import pytest
import torch

from tests.support import published
from tests.support.tools import torchrun

JOB = """
    import json, os, pathlib, signal, sys
    import train_scraped

    job, rank = sys.argv[1], os.environ["RANK"]

    def after_step(step, batch):
        numbers = [int(key) for key in batch["__key__"]]
        assert (batch["latent.npy"][:, 0] * 256).tolist() == numbers
        assert list(batch["new_caption"]) == [f"picture, no. {n:09}" for n in numbers]
        with open(f"{job}-{rank}.log", "a") as log:
            print(json.dumps([step, numbers]), file=log)
        if (job, rank, step) == ("killed", "1", 5):
            os.kill(os.getpid(), signal.SIGKILL)

    train_scraped.train(pathlib.Path("."), 1, after_step)
"""


@pytest.mark.slow
def test_scraped_images_are_trained_on_through_a_kill_and_another_world_size(tmp_path):
    def batches(job):
        logs = tmp_path.glob(f"{job}-*.log")
        return [json.loads(line) for log in logs for line in log.read_text().splitlines()]

    published.write_scraped(tmp_path)
    killed = torchrun(2, JOB, tmp_path, "killed", check=False)
    assert b"SIGKILL" in killed.stderr, killed.stderr.decode()
    assert torch.load(tmp_path / "checkpoint.pt")["step"] == 4
    warned = killed.stderr + torchrun(1, JOB, tmp_path, "resumed").stderr

    epoch = [numbers for step, numbers in batches("killed") if step <= 4]
    epoch += [numbers for _, numbers in batches("resumed")]
    seen = [number for numbers in epoch for number in numbers]
    left_out = {*published.CORRUPT, *published.TAKEN_DOWN, *published.WITHOUT_LATENTS}
    usable = {n for n in published.SCRAPED if published.similarity(n) > 0.3} - left_out
    assert 0.8 * len(usable) < len(set(seen)) < len(usable)
    assert set(seen) == {n for n in usable if n in seen or n ^ 1 in seen}  # copies stay together
    replaced = [n for n in published.CORRUPT if f"'{n:09}'".encode() in warned]
    assert len(seen) - len(set(seen)) == len(replaced) > 0
    assert all(len({number // 2 % 3 for number in numbers}) == 1 for numbers in epoch)
