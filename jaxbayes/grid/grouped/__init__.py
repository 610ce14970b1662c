"""The rule for a few shared parameters and many groups: a small grid of one-dimensional integrals."""
