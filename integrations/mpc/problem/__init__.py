"""What the user states, and its exact solution."""
