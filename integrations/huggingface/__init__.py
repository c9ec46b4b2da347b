"""Training a model with trees in it under the Hugging Face Trainer."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError(
        "raddt_integrations.huggingface needs transformers: install raddt-layer with the extra 'huggingface'"
    )

from .callback import AlphaCallback

__all__ = ["AlphaCallback"]
