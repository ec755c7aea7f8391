"""How good a model's predictions are, and turning its scores into probabilities."""
