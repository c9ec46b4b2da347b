"""NumPy tools that the layer, the trainer and the integrations share."""

from .pruning import stops_by_price

__all__ = ["stops_by_price"]
