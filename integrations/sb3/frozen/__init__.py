"""A finished tree as a policy: `FrozenPolicy`, the names that it shows, and the arena in which it plays."""
