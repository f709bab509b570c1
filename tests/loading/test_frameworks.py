"""Whole jobs: torchrun with gloo on loopback, Lightning and Accelerate."""

import json
import re
import warnings

import pytest
import torch

from tdfs import IndexedShardDataset, TdfsWarning, make_loader
from tests.support.tools import torchrun


@pytest.mark.slow
def test_the_example_survives_a_kill_and_learns(tmp_path):
    code = """
        import json, os, pathlib, signal, sys
        import train_digits

        job, rank = sys.argv[1], os.environ["RANK"]

        def after_step(step, batch):
            with open(f"{job}-{rank}.log", "a") as log:
                print(json.dumps([step, list(batch["__key__"])]), file=log)
            if (job, rank, step) == ("killed", "1", 24):
                os.kill(os.getpid(), signal.SIGKILL)

        train_digits.train(pathlib.Path("."), 5, after_step)
    """

    def steps(job):
        logs = tmp_path.glob(f"{job}-*.log")
        return [json.loads(line) for log in logs for line in log.read_text().splitlines()]

    killed = torchrun(2, code, tmp_path, "killed", check=False)
    assert b"SIGKILL" in killed.stderr, killed.stderr.decode()
    assert torch.load(tmp_path / "checkpoint.pt")["step"] == 20
    output = torchrun(3, code, tmp_path, "resumed").stdout.decode()

    kept = [entry for entry in steps("killed") if entry[0] <= 20]  # the rest died with the model
    parts = IndexedShardDataset(tmp_path / "shards").split(train=0.8, val=0.2)
    train = sorted(parts["train"].column("key"))
    last_step = 20 + -(-(len(train) - 20 * 2 * 16) // (3 * 16))
    epoch = kept + [entry for entry in steps("resumed") if entry[0] <= last_step]
    assert sorted(key for _, keys in epoch for key in keys) == train
    assert sorted(key for _, keys in kept + steps("resumed") for key in keys) == sorted(train * 5)
    assert float(re.findall(r"held-out accuracy ([\d.]+)%", output)[-1]) > 90


@pytest.mark.slow
def test_lightning_and_accelerate_do_not_split_again(samples, tmp_path):
    code = """
        import json, os
        import accelerate, lightning, torch, tdfs
        from tests.support.recorder import Recorder, trainer

        def read(batches):
            return [number for batch in batches for number in batch["cls"].tolist()]

        dataset, seen = tdfs.IndexedShardDataset("shards"), {}
        model = Recorder()
        loader = tdfs.make_loader(dataset, batch_size=4)  # before there is a process group
        trainer(devices=2, strategy="ddp", max_epochs=1).fit(model, loader)
        seen["lightning"] = model.seen

        accelerator = accelerate.Accelerator(cpu=True)
        loader = tdfs.make_loader(dataset, batch_size=4)
        accelerator.register_for_checkpointing(loader)
        seen["accelerate"] = read([next(iter(loader))])
        accelerator.save_state("state")
        accelerator.wait_for_everyone()
        loader.set_epoch(9)
        accelerator.load_state("state")
        seen["accelerate"] += read(loader)

        whole = tdfs.make_loader(dataset, batch_size=5, num_replicas=1, rank=0)
        seen["prepared"] = read(accelerator.prepare(whole))
        with open(f"{os.environ['RANK']}.json", "w") as file:
            json.dump(seen, file)
        torch.distributed.destroy_process_group()
    """
    torchrun(2, code, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for way in ("lightning", "accelerate", "prepared"):
        assert len(first[way]) == len(second[way])
        assert sorted(first[way] + second[way]) == list(range(30)), way


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("step", [3, 8, 11, "epoch"])
def test_lightning_resumes_from_its_own_checkpoints(step, samples, folder, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.recorder import Recorder, trainer

    def loader():
        return make_loader(IndexedShardDataset(folder), batch_size=4, num_workers=1)

    every = {"every_n_epochs": 1} if step == "epoch" else {"every_n_train_steps": step}
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
    whole, rest, done = Recorder(), Recorder(), 8 if step == "epoch" else step
    trainer(max_epochs=3, callbacks=[saver]).fit(whole, loader())
    trainer(max_epochs=3).fit(rest, loader(), ckpt_path=tmp_path / f"step={done}.ckpt")
    assert len({tuple(whole.seen[at : at + 30]) for at in (0, 30, 60)}) == 3
    assert rest.seen == whole.seen[done // 8 * 30 + done % 8 * 4 :]


@pytest.mark.filterwarnings("ignore")
def test_lightning_can_copy_the_loader_to_predict(samples, folder):
    from tests.support.recorder import Recorder, trainer

    loader = make_loader(IndexedShardDataset(folder), batch_size=4, shuffle=False)
    assert torch.cat(trainer().predict(Recorder(), loader)).tolist() == list(range(30))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch_size", [2, 4, 10])
def test_lightning_resumes_with_every_sample_or_a_warning(batch_size, samples, folder, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.recorder import Recorder, trainer

    dataset, first, rest = IndexedShardDataset(folder), Recorder(), Recorder()
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer(max_epochs=1, callbacks=[saver]).fit(first, make_loader(dataset, batch_size=4))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TdfsWarning)
        loader = make_loader(dataset, batch_size=batch_size)
        trainer(max_epochs=1).fit(rest, loader, ckpt_path=tmp_path / "step=2.ckpt")
    is_warned = any(warning.category is TdfsWarning for warning in caught)
    assert is_warned == (batch_size > 4) == (rest.seen != first.seen[8:])


@pytest.mark.filterwarnings("ignore")
def test_lightning_can_overfit_batches(samples, folder, tmp_path):
    from tests.support.recorder import Recorder, trainer

    model, fitter = Recorder(), trainer(max_epochs=2, overfit_batches=2)
    fitter.fit(model, make_loader(IndexedShardDataset(folder), batch_size=4))
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    assert model.seen == [*range(8)] * 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_keeps_text_in_half_precision(workers, samples, folder):
    from tests.support.recorder import Recorder, trainer

    dataset = IndexedShardDataset(folder)
    for view in (
        dataset,
        dataset.map_dict(cls=torch.Tensor.float),
        dataset.rename(bin="bin"),
        dataset.map_batches(lambda batch: batch.apply(torch.Tensor.float)),
    ):
        model = Recorder()
        loader = make_loader(view, batch_size=3, shuffle=False, num_workers=workers)
        trainer(max_steps=1, precision="bf16-true").fit(model, loader)
        (batch,) = model.batches
        assert batch["__key__"] == ["000000", "000001", "000002"]
        assert batch["bin"] == [sample["bin"] for sample in samples[:3]]
    assert batch["cls"].dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore")
def test_lightning_converts_a_ragged_batch_only_as_a_tuple(samples, folder):
    from lightning.pytorch.plugins import HalfPrecision

    convert = HalfPrecision("bf16-true").convert_input
    ragged = IndexedShardDataset(folder).map_dict(cls=lambda n: torch.ones(int(n)))
    with pytest.raises(RuntimeError):
        convert(ragged[1:3])
    rows, keys = convert(ragged.to_tuple("cls", "__key__")[1:3])
    assert [(len(row), row.dtype) for row in rows] == [(1, torch.bfloat16), (2, torch.bfloat16)]
    assert keys == ["000001", "000002"]
