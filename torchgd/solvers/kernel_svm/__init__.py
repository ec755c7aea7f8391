"""The kernel SVM's solver. Start at `solver`."""
