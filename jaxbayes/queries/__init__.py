"""Answers from a target and its grid: marginals, derived quantities, predictions and draws."""
