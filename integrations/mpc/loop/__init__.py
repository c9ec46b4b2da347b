"""The loop around a law, as it runs and as a controller stores it. It knows no problem."""
