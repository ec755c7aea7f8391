"""The compiled CPU back end. `step` is an optimizer's step, and `epoch` takes many steps of a chain of layers at once.

`epoch` has `plans` choose how the work is split into parts for the threads, and how each layer lies in memory
(`layouts`). It copies the weights to a `workspace`, has `programs` list each part's calls of kernels, and starts the
`training_loop`, which makes those calls. For each block of a batch's rows they are:

    score          scores = inputs · weights             `dense_by_feature`, `dense_by_output` or `packed`
    activate       scores → the next layer's inputs      `units`, after each hidden layer
    compare        scores → the loss's slopes            `losses`, after the last layer
    accumulate     gradient += inputsᵀ · slopes          the same module as `score`
    score          inputs' slopes = slopes · weightsᵀ    the other dense module, which sees the weights transposed
    differentiate  inputs' slopes → scores' slopes       `units`, and so back to `accumulate` for the layer before

After the batch, `gradients` clips them and applies the rule. Parts pass numbers to each other through `exchange`.
`one_output` and `one_row` join a linear model's stages where calling them in turn would take most of the time.

A kernel is compiled once for a dtype and a formula. Sizes and addresses reach it at run time, in the `records`
that `job_memory` fills in.
"""
