"""Ways to the optimum of a stated objective, by whatever gets there first."""
