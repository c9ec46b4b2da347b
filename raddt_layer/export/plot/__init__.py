"""Drawings with matplotlib: of a tree, of its regions in a plane, and of the course of a fit."""
