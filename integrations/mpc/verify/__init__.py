"""How good a controller is: runs, the trials that compare them with exact ones, proofs, and the report."""
