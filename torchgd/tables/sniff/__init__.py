"""Deciding what a file's columns hold. All the guessing about them is here, and its result is the file's `Schema`.

For a `training` file, `samples` draws cells from all the rows of each column, from which `roles` and `task` decide what
it is. For a `later` file the model says that. In both, `conventions` settles decimal marks and the order of dates.
"""
