"""Annealing of α by the Trainer's own progress, and a log of how the trees fare."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from raddt_layer import AlphaScheduler, HardObliqueTree, TreeRouter, agreement

_LOGGED_ROWS = 1024  # only the latest: older ones came from an encoder that has moved on


class AlphaCallback(Callback):
    """Raises α in every tree of the module as an `AlphaScheduler` would, to reach `end` when the Trainer stops.

    α follows from how much of `max_epochs` or `max_steps` is done, so it is right with gradient accumulation and with
    several optimisers. After a resume it is what an unbroken run of the new length would have, so it steps back if you
    raise `max_epochs`. Only training batches set it: `validate`, `test` and `predict` keep a checkpoint's α.
    `start`, `end` and `stages` are the scheduler's, and have its defaults.

    Every `log_every_n_steps` it logs these for each tree, after the tree's name in the module, as in `head/alpha`:
    `alpha`, `leaves_in_use`, and for a `HardObliqueTree` the other fields of `agreement`, as `agreement_outputs` and so
    on. They describe the latest training rows. A tree keeps none under `torch.compile`, and then logs only α.
    """

    def __init__(self, *, start: float | None = None, end: float | None = None, stages: int | None = None) -> None:
        self.start, self.end, self.stages = start, end, stages

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A new schedule sets α, so it waits for the first batch: a resumed run may validate and save before that."""
        self._scheduler: AlphaScheduler | None = None
        self._logged_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._scheduler is None:
            self._follow(trainer, batches_done=batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """This comes before the Trainer validates or saves."""
        self._follow(trainer, batches_done=batch_idx + 1)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step // every > self._logged_step // every:
            self._logged_step = trainer.global_step
            for name, tree in pl_module.named_modules():
                if isinstance(tree, HardObliqueTree | TreeRouter):
                    pl_module.log_dict({f"{name}/{key}": value for key, value in _metrics(tree).items()})

    def _follow(self, trainer: Trainer, batches_done: int) -> None:
        if self._scheduler is None:
            self._scheduler = AlphaScheduler(
                trainer.lightning_module, _total_steps(trainer), start=self.start, end=self.end, stages=self.stages
            )
        state = self._scheduler.state_dict()
        self._scheduler.load_state_dict(state | {"step": _steps_done(trainer, batches_done, state["total_steps"])})


def _total_steps(trainer: Trainer) -> int:
    total = trainer.estimated_stepping_batches
    if not 0 < total < math.inf:
        raise ValueError(
            "AlphaCallback must know how long training lasts: give the Trainer max_steps, or max_epochs and a loader "
            f"with a length, got max_steps={trainer.max_steps}, max_epochs={trainer.max_epochs} "
            f"and {trainer.num_training_batches} batches an epoch"
        )
    return int(total)


def _steps_done(trainer: Trainer, batches_done: int, total_steps: int) -> int:
    """The share of `total_steps` that is done, by whichever of the Trainer's two limits is nearer.

    `global_step` alone will not do: it counts each optimiser's steps, as `max_steps` does, but epochs count batches.
    """
    by_steps = total_steps * trainer.global_step // trainer.max_steps if trainer.max_steps > 0 else 0
    n_batches, n_epochs = trainer.num_training_batches, trainer.max_epochs
    if n_batches == math.inf or n_epochs is None or n_epochs < 1:
        return by_steps
    per_epoch = math.ceil(n_batches / trainer.accumulate_grad_batches)  # the last batch always takes a step
    in_epoch = per_epoch if batches_done >= n_batches else batches_done // trainer.accumulate_grad_batches
    return max(by_steps, total_steps * (trainer.current_epoch * per_epoch + in_epoch) // (n_epochs * per_epoch))


def _metrics(tree: HardObliqueTree | TreeRouter) -> dict[str, float]:
    metrics = {"alpha": tree.alpha}
    rows = tree.recent_rows.rows()
    if rows is None:
        return metrics
    rows = rows[-_LOGGED_ROWS:].to(tree.split_threshold.device)
    if isinstance(tree, HardObliqueTree):
        fields = agreement(tree, rows)._asdict()
        metrics |= {f"agreement_{key}": value for key, value in fields.items() if key != "leaves_in_use"}
    return metrics | {"leaves_in_use": float(len(tree.leaf_index(rows).unique()))}
