"""A plant that is given as functions, with a controller to imitate or a cost to lower."""
