"""A tree as one C99 file. The C itself is in `templates/`, and `writer.py` fills it in, for controllers too."""

from .tables import CCost
from .tree import c_cost, to_c, to_c_header

__all__ = ["CCost", "c_cost", "to_c", "to_c_header"]
