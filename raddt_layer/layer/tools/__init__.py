"""What users do to a trainable tree: anneal it, measure it, refit it, make it smaller, and convert it."""
