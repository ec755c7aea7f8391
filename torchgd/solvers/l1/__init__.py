"""Penalties with a kink at zero: L1, the elastic net, and weights that may not be negative.

| File | Job |
|---|---|
| `lasso` | the squared loss, at one penalty or along a path |
| `proximal` | any other smooth loss, by proximal Newton steps |
| `working_set` | the quadratic problem on a few features, which both of those solve again and again |
| `coordinates`, `active_set` | its two solvers: from the columns, and from their Gram matrix |
| `gradient_steps` | in place of a working set, for dense rows on which most features get a weight |
| `optimality` | the step along one axis, and the duality gap |
"""
