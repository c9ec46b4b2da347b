"""What holds for every state. `claims.py` makes each claim, and the other files hold its tools."""
