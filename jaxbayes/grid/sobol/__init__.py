"""The rule for 4 to 12 free dimensions: Sobol points, carried onto the posterior by fitted maps."""
