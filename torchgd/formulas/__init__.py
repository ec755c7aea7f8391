"""The mathematics, and no loops: update rules, losses and penalties as pure functions.

A formula uses arithmetic, comparisons and the functions in `operations`, and nothing else, so that every back end can
run it: NumPy, torch, the CPU's vector code and Triton.
"""
