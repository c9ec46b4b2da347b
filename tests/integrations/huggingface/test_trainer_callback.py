"""α under the Hugging Face Trainer is that of an `AlphaScheduler` stepped by hand."""

import pytest
import torch
import transformers
from raddt_integrations.huggingface import AlphaCallback
from torch import nn

from raddt_layer import AlphaScheduler, HardObliqueTree

STEPS = 6
ROWS = [{"x": torch.tensor([i, i % 3, 1.0]), "labels": i % 2} for i in range(48)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(3, 3), HardObliqueTree(3, 2, depth=1, task="classification"))
        self.alphas = []  # of each training batch

    def forward(self, x, labels):
        if self.training:
            self.alphas.append(self.head[1].alpha)
        outputs = self.head(x)
        return {"loss": nn.functional.nll_loss(outputs, labels), "logits": outputs}


def by_hand(**options):
    """α before each step, and after the last."""
    model = Model()
    scheduler = AlphaScheduler(model, STEPS, **options)
    alphas = [model.head[1].alpha]
    for _ in range(STEPS):
        scheduler.step()
        alphas.append(model.head[1].alpha)
    return alphas


def trainer(folder, model, callback, metrics=None, **options):
    options = {"max_steps": STEPS, "save_steps": 2, "per_device_train_batch_size": 8} | options
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **options)
    data = {"train_dataset": ROWS, "eval_dataset": ROWS[:8]}
    return transformers.Trainer(model, arguments, callbacks=[callback], compute_metrics=metrics, **data)


@pytest.mark.parametrize("options", [{}, {"start": 0.5, "end": 4, "stages": 3}])
def test_alpha_follows_the_optimiser_steps_of_a_run_given_in_epochs(tmp_path, options):
    model = Model()
    run = {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 2}
    trainer(tmp_path, model, AlphaCallback(**options), **run).train()
    expected = by_hand(**options)
    assert model.alphas[::2] == model.alphas[1::2] == expected[:-1]
    assert model.head[1].alpha == expected[-1]


@pytest.mark.parametrize("restore", [False, True])
def test_a_resumed_run_goes_on_with_the_schedule(tmp_path, restore):
    for checkpoint in (None, str(tmp_path / "checkpoint-4")):
        model = Model()
        run = trainer(tmp_path, model, AlphaCallback(start=1, end=64), restore_callback_states_from_checkpoint=restore)
        run.train(resume_from_checkpoint=checkpoint)
    assert model.alphas == pytest.approx([16, 32])


def test_the_best_model_keeps_its_own_alpha(tmp_path):
    model = Model()
    scores = iter([1.0, 0.0, 0.0, 0.0])
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "score"}
    run = trainer(tmp_path, model, AlphaCallback(start=1, end=64), lambda _: {"score": next(scores)}, **best)
    run.train()
    run.evaluate()
    assert model.head[1].alpha == pytest.approx(4)


def test_trees_are_found_inside_a_wrapper(tmp_path):
    model = Model()
    wrapped = torch.compile(model, backend="eager")
    state = transformers.TrainerState(max_steps=STEPS, global_step=3)
    AlphaCallback(start=1, end=64).on_train_begin(None, state, None, model=wrapped)
    assert model.head[1].alpha == pytest.approx(8)


@pytest.mark.parametrize("options", [{"start": 0}, {"end": "high"}, {"stages": 1}])
def test_a_bad_option_is_named_before_training(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        AlphaCallback(**options)
