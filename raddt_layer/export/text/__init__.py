"""A tree in words: its rules, and the explanation of one row. `wording.py` writes one split or leaf, for plots too."""
