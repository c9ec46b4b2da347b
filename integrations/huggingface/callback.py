"""Annealing of α by the Trainer's own step count."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from raddt_layer import AlphaScheduler, checks


class AlphaCallback(TrainerCallback):
    """Raises α in every tree of the Trainer's model, as an `AlphaScheduler` over the Trainer's `max_steps` would.

    α follows from the number of optimiser steps taken, so it is right with gradient accumulation, and after a resume
    with no state to restore. Nothing is set once training ends: a best model that the Trainer loads keeps its own α.
    `start`, `end` and `stages` are the scheduler's, and have its defaults.
    """

    def __init__(self, *, start: float | None = None, end: float | None = None, stages: int | None = None) -> None:
        self.start = None if start is None else checks.positive("start", start)
        self.end = None if end is None else checks.positive("end", end)
        self.stages = None if stages is None else checks.integer("stages", stages, 2)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Each run gets a new schedule, since `model_init` or a search may have replaced the model."""
        model = kwargs["model"]
        self._scheduler = AlphaScheduler(model, state.max_steps, start=self.start, end=self.end, stages=self.stages)
        self.on_step_end(args, state, control)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """This comes after each optimiser step, and before the Trainer evaluates or saves."""
        self._scheduler.load_state_dict(self._scheduler.state_dict() | {"step": state.global_step})
