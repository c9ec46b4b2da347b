"""A linear MPC: from the user's arguments to its model, its quadratic program and its loop."""
