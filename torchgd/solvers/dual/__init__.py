"""Dual coordinate ascent, for any loss that has a conjugate, with an L2 penalty, on rows in memory.

| Module | Holds |
|---|---|
| `choice` | when it suits a smooth loss. It alone does not load Numba |
| `solver` | a fit with a smooth loss, and its hand-over if ascent is slow. `solvers.svm` has the SVM's |
| `ascent` | rounds of passes over the rows, and the judgement that they are too slow |
| `state` | the weights and the coefficients, and the bounds on the optimum that they prove |
| `kernels` | the loops over the rows, into which the loss's formulas are traced |
"""
