"""Whole jobs: torchrun with gloo on loopback, Lightning, Accelerate and transformers."""

import json
import re

import pytest
import torch
from torch.utils.data import DataLoader

from tdfs import CheckpointError, IndexedShardDataset, ShardSampler, TdfsError, make_loader, mix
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
        try:
            read(accelerator.prepare(tdfs.make_loader(dataset, batch_size=5)))
        except tdfs.TdfsError as error:
            seen["divided twice"] = str(error)
        with open(f"{os.environ['RANK']}.json", "w") as file:
            json.dump(seen, file)
        torch.distributed.destroy_process_group()
    """
    torchrun(2, code, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert "num_replicas=1" in first["divided twice"]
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
@pytest.mark.parametrize("limit", [None, 3])
def test_lightning_resumes_with_a_larger_batch_only_between_epochs(limit, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.recorder import Recorder, trainer

    def fit(batch_size, checkpoint=None, **options):
        model = Recorder()
        loader = make_loader([{"cls": n} for n in range(30)], batch_size=batch_size)
        fitter = trainer(max_epochs=2, **options)
        fitter.fit(model, loader, ckpt_path=checkpoint and tmp_path / checkpoint)
        return model.seen

    whole = fit(4)
    savers = [
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2),
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
    ]
    fit(4, callbacks=savers, limit_train_batches=limit)
    assert fit(2, "step=2.ckpt") == whole[8:]
    assert fit(10, "epoch=0.ckpt") == whole[30:]
    with pytest.raises(CheckpointError, match="4 samples a step, and there are now 10"):
        fit(10, "step=2.ckpt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("short", "accumulation"), [(8, 1), (11, 1), (3, 2)])
def test_lightning_resumes_a_loader_that_it_cycles(short, accumulation, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.recorder import Recorder, trainer

    class Pairs(Recorder):
        def training_step(self, batch):
            self.seen.append([part.tolist() for part in batch.values()])
            return self.weight**2

    def fit(checkpoint=None, **options):
        model = Pairs()
        loaders = make_loader({"long": range(16), "short": range(short)}, batch_size=4)
        fitter = trainer(max_epochs=3, accumulate_grad_batches=accumulation, **options)
        fitter.fit(model, loaders, ckpt_path=checkpoint and tmp_path / checkpoint)
        return model.seen

    savers = [
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
    ]
    whole = fit(callbacks=savers)
    for step in range(1, 9 // accumulation):
        assert fit(f"step={step}.ckpt") == whole[step * accumulation :], step
    assert fit("epoch=0.ckpt") == whole[4:]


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


def prepared(loader, rank=0, ranks=2, **options):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    PartialState(cpu=True)
    return prepare_data_loader(loader, num_processes=ranks, process_index=rank, **options)


def numbers(batches):
    return [number for batch in batches for number in batch.tolist()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split_batches": True},
        {"use_seedable_sampler": True},
        {"use_stateful_dataloader": True},
    ],
)
def test_accelerate_may_not_divide_the_samples_again(options):
    from accelerate import skip_first_batches

    data, ranks = range(24), {"num_replicas": 2, "rank": 1}
    for loader in (
        make_loader(data, batch_size=2, **ranks),
        make_loader(data, batch_size=2, bucket_by=[n % 2 for n in data], **ranks),
        DataLoader(data, 2, sampler=ShardSampler(data, **ranks), num_workers=1),
    ):
        twice = prepared(loader, **options)
        for each in (twice, skip_first_batches(twice, 1)):
            with pytest.raises(TdfsError, match="num_replicas=1"):
                next(iter(each))


@pytest.mark.parametrize("ranks", [1, 3])
def test_accelerate_resumes_a_loader_that_it_divides(ranks):
    from accelerate import skip_first_batches

    unprepared, seen = make_loader(range(24), batch_size=2), []
    unprepared.set_epoch(5)
    for rank in range(ranks):
        loader = make_loader(range(24), batch_size=2, num_replicas=1)
        resumed = skip_first_batches(prepared(loader, rank, ranks), 1)
        resumed.set_epoch(5)
        seen += numbers(resumed)
        with pytest.raises(CheckpointError, match="prepare"):
            loader.state_dict()
    assert sorted(seen) == sorted(numbers(unprepared)[2 * ranks :])


def test_a_loader_and_its_prepared_copy_do_not_share_a_position():
    loader = make_loader(range(24), batch_size=2)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    copy = prepared(loader, ranks=1)
    for each in (copy, loader):
        with pytest.raises(CheckpointError, match="prepare"):
            next(iter(each))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ({}, (4, 1), (4, 1)),
        ({"num_workers": 1}, (2, 2), (4, 1)),
        ({"bucket_by": [n % 2 for n in range(10)], "threads": 1}, (2, 2), (2, 2)),
    ],
)
def test_the_trainer_of_transformers_resumes(options, before, after, tmp_path):
    from transformers import Trainer, TrainingArguments

    data = [{"x": n} for n in range(14)]
    data = data[:10] if "bucket_by" in options else mix([data], length=10)

    def train(batch_size, accumulation, checkpoint=None):
        steps = {}

        class Model(torch.nn.Linear):
            def forward(self, x):
                steps.setdefault(trainer.state.global_step, []).extend(x.tolist())
                return {"loss": self.weight.sum()}

        saving = {"save_strategy": "no"} if checkpoint else {"save_steps": 1}
        arguments = TrainingArguments(
            tmp_path, gradient_accumulation_steps=accumulation, use_cpu=True, **saving
        )
        trainer = Trainer(Model(1, 1), arguments)
        trainer.get_train_dataloader = lambda: make_loader(data, batch_size=batch_size, **options)
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return list(steps.values())

    whole = train(*before)
    assert len(whole) == 9
    for step in (1, 3, 5):
        assert train(*after, step) == whole[step:]
