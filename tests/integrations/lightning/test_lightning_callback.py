"""The callback under a real Trainer."""

import csv
import pickle

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from raddt_integrations.lightning import AlphaCallback
from torch.utils.data import DataLoader

from raddt_layer import HardObliqueTree, TreeFeedForward, agreement

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning")
ROWS = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader(ROWS, batch_size=8)  # five batches


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.block = TreeFeedForward(3, 4, depth=1)
        self.head = HardObliqueTree(3, depth=2)
        self.alphas = []

    def training_step(self, x):
        self.alphas.append(self.head.alpha)
        return self.head.expected_loss(x + self.block(x), x[:, 0])

    def validation_step(self, x):
        self.validated_at = self.head.alpha

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x):
        self.manual_backward(super().training_step(x))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.01) for part in (self.block, self.head)]


def trainer(*callbacks, logger=False, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": bool(callbacks)}
    annealing = pickle.loads(pickle.dumps(AlphaCallback(start=1, end=100)))  # as a spawned process gets it
    return Trainer(accelerator="cpu", callbacks=[*callbacks, annealing], logger=logger, **quiet, **options)


def schedule(steps, total):
    return pytest.approx([100 ** (step / total) for step in steps], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "steps", "total"),
    [
        (Model, {"max_epochs": 2}, range(10), 10),
        (Model, {"max_steps": 7}, range(7), 7),
        (Model, {"max_epochs": 2, "max_steps": 7}, range(7), 7),
        (Model, {"max_epochs": 1, "max_steps": 7}, range(5), 5),
        (Model, {"max_epochs": 2, "limit_train_batches": 2}, range(4), 4),
        (Model, {"max_epochs": 2, "accumulate_grad_batches": 2}, [0, 0, 1, 1, 2, 3, 3, 4, 4, 5], 6),
        (TwoOptimizers, {"max_epochs": 2}, range(10), 10),
        (TwoOptimizers, {"max_steps": 8}, range(4), 4),
        (TwoOptimizers, {"max_epochs": 1, "max_steps": 20}, range(5), 5),
    ],
)
def test_alpha_reaches_its_end_when_the_trainer_stops(kind, options, steps, total):
    model = kind()
    trainer(**options).fit(model, LOADER)
    assert model.alphas == schedule(steps, total)
    assert model.head.alpha == 100


def test_a_stream_needs_max_steps():
    model = Model()
    trainer(max_steps=3).fit(model, iter(ROWS.split(8)))
    assert model.alphas == schedule(range(3), 3)
    with pytest.raises(ValueError, match=r"give the Trainer max_steps.*inf batches"):
        trainer(max_epochs=2).fit(Model(), iter(ROWS.split(8)))


@pytest.mark.parametrize(
    ("kind", "every", "step", "done"),
    [(Model, None, 5, 5), (Model, 5, 5, 5), (Model, 2, 6, 6), (TwoOptimizers, None, 10, 5), (TwoOptimizers, 2, 14, 7)],
)
def test_a_resumed_run_follows_the_schedule_of_its_new_length(tmp_path, kind, every, step, done):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=every)
    trainer(saver, max_epochs=2).fit(kind(), LOADER, LOADER)
    for epochs in 2, 3:
        model = kind()
        trainer(max_epochs=epochs).fit(model, LOADER, LOADER, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert model.alphas == schedule(range(done, 5 * epochs), 5 * epochs)


def test_validation_keeps_the_alpha_of_a_checkpoint(tmp_path):
    fitted, model = trainer(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), max_epochs=2), Model()
    fitted.fit(model, LOADER)
    fitted.validate(model, LOADER, ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    assert model.validated_at == model.head.alpha == pytest.approx(10)


def test_each_tree_is_logged(tmp_path):
    model, logger = Model(), CSVLogger(tmp_path)
    trainer(logger=logger, max_epochs=2, log_every_n_steps=2).fit(model, LOADER)
    with open(logger.experiment.metrics_file_path, encoding="utf-8") as file:
        lines = [{key: float(value) for key, value in line.items()} for line in csv.DictReader(file)]
    assert [line["head/alpha"] for line in lines] == schedule([2, 4, 6, 8, 10], 10)
    expected = agreement(model.head, model.head.recent_rows.rows())
    assert lines[-1]["head/agreement_outputs"] == pytest.approx(expected.outputs)
    assert lines[-1]["head/leaves_in_use"] == expected.leaves_in_use
    assert lines[-1]["block.router/leaves_in_use"] == 2
