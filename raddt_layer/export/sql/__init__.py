"""A tree as a SQL query. `query.py` joins `inputs.py`, `routing.py` and the outputs, in the words of `syntax.py`."""
