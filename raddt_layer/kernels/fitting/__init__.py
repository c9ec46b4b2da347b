"""The inner loops of `fit_tree`: gradient descent, cuts, sums for the leaves, and the teacher's boosting."""
