"""Training a model with trees in it under Lightning's Trainer."""

from raddt_layer.checks import import_extra
from raddt_layer.migrations import name_for_pickles

import_extra("lightning", "lightning")

from .callback import AlphaCallback  # noqa: E402

__all__ = ["AlphaCallback"]

name_for_pickles(__name__)
