"""The rule for hierarchical models: a small grid of one-dimensional integrals."""
