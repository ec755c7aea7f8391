"""The compiled CPU back end. `step` is an optimizer's step, and `epoch` takes many steps of a linear model at once.

`epoch` has `layouts` choose how the work lies in memory and is split into parts for the threads, copies the weights to
a `workspace`, and starts a loop from `training_loop`. For each block of a batch's rows that loop calls three kernels,
and after each batch a fourth:

    score        scores = rows · weights          `dense_by_feature`, `dense_by_output` or `packed`
    compare      scores → the loss's slopes       `losses`
    accumulate   gradient += rowsᵀ · slopes       the same module as `score`
    update       the rule, on weights and bias    `updates`

`one_output` and `one_row` join these stages for the shapes where calling them in turn would take most of the time.
"""
