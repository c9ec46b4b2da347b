"""Gradient descent on a soft tree."""
