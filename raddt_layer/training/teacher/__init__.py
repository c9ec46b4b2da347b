"""A tree for new data: the ensemble that teaches it, the rows that it learns from, and its finishing."""
