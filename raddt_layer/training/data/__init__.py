"""From the user's table to the scaled rows that a fit reads, and back to the user's units."""
