"""A linear MPC: from the user's arguments to its model, its quadratic program and its loop."""

from .formulation import LinearFormulation
from .mpc import LinearMPC, Solution

__all__ = ["LinearFormulation", "LinearMPC", "Solution"]
