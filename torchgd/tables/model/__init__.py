"""A trained model: how it predicts, what it weighs, and the file that holds it."""
