"""Choose nodes and weights for a density, and estimate their error. Knows nothing of NumPyro."""
