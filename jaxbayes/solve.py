"""Target in, grid out: search for the mass, lay a rule on it, and accept the result or refuse."""

from collections.abc import Callable

import numpy as np

from jaxbayes.density import FLOOR
from jaxbayes.errors import (
    AccuracyError,
    ImpossibleDataError,
    ImproperPosteriorError,
    JaxBayesError,
    TooManyParametersError,
)
from jaxbayes.grid.laws import quietly
from jaxbayes.grid.place import place
from jaxbayes.grid.rule import Grid
from jaxbayes.grid.search import search
from jaxbayes.grid.sobol.grid import place as scatter
from jaxbayes.grid.tree import first_size
from jaxbayes.grid.views import Counted
from jaxbayes.model.target import Target

AIM, MANY_AIM = 1e-6, 1e-3
"""The default aims for up to FEW free dimensions, and for more."""
FEW = 3
SMALL_PRODUCT = 3e5
"""The nodes of a first nested rule that is worth laying on more than FEW axes, at MANY_AIM."""
WORST_USABLE = 1e-2
"""A default fit that misses its aim is returned, with its error, if that is no more than this."""
MOST_PARAMETERS = 12
PATIENCE = 4.0
"""How many times the default budget is spent on a tolerance that the user asked for."""

Tick = Callable[[int], object]


def solve(target: Target, *, tol: float | None = None, tick: Tick | None = None) -> Grid:
    """The grid of one target."""
    (grid,) = solve_each(target, tol=tol, tick=tick)
    if isinstance(grid, JaxBayesError):
        raise grid
    return grid


@quietly
def solve_each(
    target: Target, *, tol: float | None = None, tick: Tick | None = None
) -> list[Grid | JaxBayesError]:
    """The grid of each problem of a batch, or the reason why it has none."""
    if len(target.axes) > MOST_PARAMETERS:
        raise TooManyParametersError(
            f"The model has {len(target.axes)} coupled parameters, and a grid can cover at most "
            f"{MOST_PARAMETERS}. Use NumPyro's NUTS, which takes the same model."
        )
    density = Counted(target, tick)
    found = search(density, np.arange(target.count))
    best = found.peaks.take(np.searchsorted(found.peaks.which, np.arange(target.count)))
    results: dict[int, Grid | JaxBayesError] = {
        int(problem): ImpossibleDataError(target.explain(best.point[problem][:, None]))
        for problem in np.flatnonzero(best.height < FLOOR)
    }
    possible = np.flatnonzero(best.height >= FLOOR)
    few = len(target.axes) <= FEW
    aim = tol or (AIM if few else MANY_AIM)
    # A product rule costs little more for each further digit, so a tight aim favours it.
    product = few or first_size(target.axes) <= SMALL_PRODUCT * min(MANY_AIM / aim, 50)
    rule = place if product else scatter
    for problem, grid in rule(density, found, possible, aim, PATIENCE if tol else 1.0):
        results[problem] = _accept(target, grid, tol)
    return [results[problem] for problem in range(target.count)]


def _accept(target: Target, grid: Grid | JaxBayesError, tol: float | None) -> Grid | JaxBayesError:
    if isinstance(grid, JaxBayesError) or grid.error <= (tol or WORST_USABLE):
        return grid
    remedy = "Ask for a larger tol, or " if tol else "Try to "
    return AccuracyError(
        f"The grid reached an error of {grid.error:.1e} in {grid.evaluations:,} evaluations, short "
        f"of {tol or WORST_USABLE:.0e}. {remedy}centre and scale the data, choose parameters that are "
        "less entangled, or use NumPyro's NUTS."
    )
