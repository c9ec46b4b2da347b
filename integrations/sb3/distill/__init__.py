"""From a teacher, a log or another tree to a small `FrozenPolicy` of high return."""
