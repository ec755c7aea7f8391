"""The mathematics, and no loops: update rules and losses as pure elementwise functions.

A formula uses arithmetic, comparisons, `sqrt` and `where`, and nothing else, so that every back end can run it.
"""
