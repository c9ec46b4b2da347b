"""Training a model with trees in it under the Hugging Face Trainer."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError(
        "raddt_integrations.huggingface needs transformers: install raddt-layer with the extra 'huggingface'"
    )

from raddt_layer.migrations import name_for_pickles

from .callback import AlphaCallback

__all__ = ["AlphaCallback"]

name_for_pickles(__name__)
