"""What `fit_tree` tries in its search for a tree. The driver, the nodes and the split improver are in `trees`.

A new move is a function from a `Subtree` to proposals for its place. Write it in `oblique_moves.py` or, if it keeps to
a limit on the columns of a split, in `limited_moves.py`. Then give it a turn in a schedule in `search.py`.
"""
