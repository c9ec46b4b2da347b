"""Closed-loop runs, proofs and the report."""
