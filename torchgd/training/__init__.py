"""`fit`, and what it is made of.

From `fit` to the kernel:

1. `task` checks what is to be trained, and `sources` opens the rows.
2. `fit` loops over the epochs, with the callbacks, the scheduler and the checkpoint between them.
3. `trainer` takes an epoch's chunks of rows to the engine, and adds up their losses.
4. `closed_form` finds out whether the gradient has one: `chains` reads the model, and `torch_losses` the loss.
5. `engine` takes the steps on a chunk: one at a time, by autograd or `eager`, or by handing runs of them to `fused`,
   which calls the kernel.
"""
