"""Mixtures of experts whose routing is a hard tree: the `router`, its `beam` search, and the `blocks` that hold it."""
