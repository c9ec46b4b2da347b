"""NumPy tools that the layer, the trainer and the integrations share."""
