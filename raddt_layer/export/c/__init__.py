"""A tree as one C99 file. The C itself is in `templates/`, and `writer.py` fills it in, for controllers too."""
