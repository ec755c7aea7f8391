"""From a file to a model: training, scoring, saving and predicting on tables."""
