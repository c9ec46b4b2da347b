"""The torch modules, and the tools that work on them."""
