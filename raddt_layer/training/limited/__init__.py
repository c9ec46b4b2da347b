"""The search for a tree whose splits may use only a few columns each."""
