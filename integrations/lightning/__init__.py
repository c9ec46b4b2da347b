"""Training a model with trees in it under Lightning's Trainer."""

from importlib.util import find_spec

if find_spec("lightning") is None:
    raise ImportError("raddt_integrations.lightning needs lightning: install raddt-layer with the extra 'lightning'")

from raddt_layer.migrations import name_for_pickles

from .callback import AlphaCallback

__all__ = ["AlphaCallback"]

name_for_pickles(__name__)
