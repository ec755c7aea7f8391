"""Training: `fit` and its engines, stopping rules, rate finding and the gradient check."""
