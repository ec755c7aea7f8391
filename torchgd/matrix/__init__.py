"""The rows of a linear problem, and the passes over them."""
