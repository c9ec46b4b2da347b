"""Adapters between raddt_layer and other libraries. Each subpackage needs its own extra."""
