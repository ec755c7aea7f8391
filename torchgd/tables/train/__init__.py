"""From a table to a fitted model: the options, the split, the penalty and the fit."""
