"""`fit`, and what it is made of.

From `fit` to the kernel: `task` checks the arguments, and `sources` opens the rows. `engine_choice` picks an engine,
and `epochs` runs the loop over epochs, in which `passes` takes the engine over each chunk of rows. The engine in
`fused` hands runs of steps to a back end's `epoch` module; those in `engine` take one step at a time.
"""
