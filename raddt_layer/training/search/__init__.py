"""The search for a tree's structure."""
