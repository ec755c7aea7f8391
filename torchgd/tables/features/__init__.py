"""From a `Table` to a matrix.

`learning` finds each column's mean, categories or terms in the training rows, and gives one of the `encoders`, which
the model saves. `encoding` puts their features side by side. A `target` gives the numbers or classes to predict.
"""
