"""Fitting a tree to a table. The public names are in `raddt_layer`."""
