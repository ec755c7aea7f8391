"""Loops, and no mathematics: each back end runs the formulas on one kind of hardware."""
