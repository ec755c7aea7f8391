"""From a `Table` to a matrix.

`target` and `roles` decide what each column is. `learning` finds each one's mean, categories or terms in the training
rows, and gives one of the `encoders`, which the model saves. `encoding` puts their features side by side.
"""
