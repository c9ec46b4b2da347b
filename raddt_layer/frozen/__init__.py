"""The finished tree: its fields, its output map and its JSON."""
