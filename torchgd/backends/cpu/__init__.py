"""The compiled CPU back end. `step` is an optimizer's step, and `epoch` takes many steps of a linear model at once.

`epoch` has `layouts` choose how the work lies in memory and is split between threads, and starts a loop from
`training_loop`. For each block of rows that loop calls three kernels: scores and gradients from `dense_by_feature`,
`dense_by_output` or `packed`, and between them `losses`. After each batch it calls `updates`. `one_output` and
`one_row` join these stages for the shapes where calling them in turn would take most of the time.
"""
