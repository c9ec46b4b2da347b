"""A tree as a SQL query. `query.py` routes the rows that `inputs.py` reads, in the words of `syntax.py`."""
