"""What ships: the law, its C and its file."""
