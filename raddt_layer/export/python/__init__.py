"""A tree as one plain Python function, and such a function as a tree."""
