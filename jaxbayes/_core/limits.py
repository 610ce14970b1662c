"""How many coupled dimensions can be integrated, and how many values drawn."""

from jaxbayes.errors import JaxBayesError

FEW = 3
"""Those that a product rule covers at any aim, as its cost is a power of their number."""
MOST_SHARED = 4
"""Those of the hyperparameters of a hierarchy, where every node is an integral over all groups."""
MOST_PARAMETERS = 12
"""Those that quasi-Monte Carlo covers: beyond them it seldom reaches three digits in seconds."""
SMALL_BLOCK = 6
"""Those of one group's effects that a lattice rule covers, at each value of the hyperparameters."""
WORST_USABLE = 1e-2
"""A default fit that misses its aim is returned, with its error, if that is no more than this."""
EXTREME_SD = 1e4
"""An sd of so many widths of the bulk describes a remote tail alone, and may be given up."""
MOST_DRAWN = 10**9
"""Draws times their values in one call, which then takes tens of gigabytes."""


def check_draws(n: int, size: int) -> None:
    if n > (most := MOST_DRAWN // max(size, 1)):
        each = f" for draws of {size:,} values" * (size > 1)
        raise JaxBayesError(f"n is {n:,}, and the limit is {most:,}{each}. Draw in batches.")
