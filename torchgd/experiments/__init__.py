"""The MNIST runs, the comparison of optimizers, and the demonstrations of descent."""
