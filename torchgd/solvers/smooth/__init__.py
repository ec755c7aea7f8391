"""Minimise a smooth loss with an L2 penalty.

`newton` solves a small problem in memory exactly. Any other goes to `solver`, which needs only passes over the rows,
and hands a slow fit back to `newton` where that can hold it. It joins these parts:

| Module | Job |
|---|---|
| `passes` | the objective and its gradient at a point |
| `lbfgs`, `trust_region` | the iteration: which point to try next |
| `plan`, `measurement`, `preconditioner` | how much of the Hessian to take, taking it, and inverting it |
| `hessian` | when to take it again |
| `distance` | how far the objective is above the optimum |
| `stopping` | whether that is near enough, for the weights and the probabilities too |
| `precision` | whether float32 will do |
| `state` | what a checkpoint keeps |

In all of them a *model* is an array (outputs, features + 1), with each output's bias last.
"""
