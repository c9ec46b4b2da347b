"""The rows that a fit reads, and the splits that route them."""
