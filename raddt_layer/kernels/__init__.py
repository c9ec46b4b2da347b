"""Fast paths in numba, equal to `raddt_layer.functional` within the tolerances in docs/method.md.

Most modules here import numba, so the rest of the package imports them on first use.
"""
