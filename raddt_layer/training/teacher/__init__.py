"""The ensemble that teaches a tree for new data."""
