"""Turn a NumPyro model and its data into a target density. Knows nothing of grids."""
