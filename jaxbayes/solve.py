"""Target in, grid out: search for the mass, lay a rule on it, and accept the result or refuse."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from jaxbayes.density import FLOOR, Density
from jaxbayes.errors import (
    AccuracyError,
    ImpossibleDataError,
    JaxBayesError,
    TooManyParametersError,
)
from jaxbayes.grid.laws import quietly
from jaxbayes.grid.nested.tree import first_size
from jaxbayes.grid.placed.place import place
from jaxbayes.grid.rule import Grid
from jaxbayes.grid.search.find import search
from jaxbayes.grid.search.hints import with_hints
from jaxbayes.grid.search.peaks import Found
from jaxbayes.grid.views import Counted
from jaxbayes.groups import Split
from jaxbayes.model.centres import centres
from jaxbayes.model.target import Target

AIM, MANY_AIM = 1e-6, 1e-3
"""The default aims for up to FEW free dimensions, and for more."""
GROUPED_AIM = 1e-4
"""The default aim for a few shared parameters and a plate of effects."""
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
    if len(target.axes) <= FEW:
        return _coupled(target, tol, tick)
    from jaxbayes.model.groups.split import singles, split

    results: list[Grid | JaxBayesError] = []
    for one in singles(target):
        try:
            results.append(_grouped(one, split(one), tol, tick))
        except TooManyParametersError as reason:
            if len(target.axes) <= MOST_PARAMETERS:
                return _coupled(target, tol, tick)
            raise TooManyParametersError(
                f"The model has {len(target.axes)} coupled parameters, and a grid can cover at "
                f"most {MOST_PARAMETERS}. They are not independent group effects, since {reason}. "
                "Use NumPyro's NUTS, which takes the same model."
            ) from None
        if isinstance(results[-1], AccuracyError) and len(one.axes) <= MOST_PARAMETERS:
            results[-1:] = _coupled(one, tol, tick)
    return results


def _grouped(
    target: Target, parts: Split, tol: float | None, tick: Tick | None
) -> Grid | JaxBayesError:
    from jaxbayes.grid.grouped import fit as grouped
    from jaxbayes.grid.grouped.grid import Grouped

    aim, patience = tol or GROUPED_AIM, PATIENCE if tol else 1.0
    rule = partial(_shared_grid, aim / 2, patience)
    try:
        solution = grouped.solve(parts, aim, patience, rule, tick)
    except grouped.Impossible as miss:
        return ImpossibleDataError(target.explain(*miss.args))
    except JaxBayesError as refusal:
        return refusal
    solution.density.tick = None
    return _accept(target, Grouped(solution, aim, rule, solution.density.evaluations), tol)


def _rule(product: bool) -> Callable[..., Iterator[tuple[int, Grid | JaxBayesError]]]:
    """Only the product rule is imported beforehand, so that a small fit starts sooner."""
    if product:
        return place
    from jaxbayes.grid.sobol.grid import place as scatter

    return scatter


def _shared_grid(aim: float, patience: float, density: Density, found: Found) -> Grid:
    rule = _rule(first_size(density.axes) <= SMALL_PRODUCT)
    ((_, grid),) = rule(Counted(density), found, np.zeros(1, int), aim, patience)
    if isinstance(grid, JaxBayesError):
        raise grid
    return grid


def _coupled(target: Target, tol: float | None, tick: Tick | None) -> list[Grid | JaxBayesError]:
    density = Counted(target, tick)
    found, few = search(density, np.arange(target.count)), len(target.axes) <= FEW
    for problem, hints in enumerate(map(centres, _hinted(target))):
        found = with_hints(density, found, problem, hints) if len(hints) else found
    best = found.highest(np.arange(target.count))
    results: dict[int, Grid | JaxBayesError] = {
        int(problem): ImpossibleDataError(target.explain(best.point[problem][:, None]))
        for problem in np.flatnonzero(best.height < FLOOR)
    }
    possible = np.flatnonzero(best.height >= FLOOR)
    aim = tol or (AIM if few else MANY_AIM)
    # A product rule costs little more for each further digit, so a tight aim favours it.
    product = few or first_size(target.axes) <= SMALL_PRODUCT * min(MANY_AIM / aim, 50)
    rule = _rule(product)
    for problem, grid in rule(density, found, possible, aim, PATIENCE if tol else 1.0):
        results[problem] = _accept(target, grid, tol)
        # Scattered points give fewer digits, but need not trace a shape that is too intricate.
        if product and isinstance(results[problem], AccuracyError) and _may_scatter(target, tol):
            ((_, rough),) = _rule(False)(density, found, np.array([problem]), tol or MANY_AIM, 1)
            if not isinstance(rough := _accept(target, rough, tol), JaxBayesError):
                results[problem] = rough
    return [results[problem] for problem in range(target.count)]


def _hinted(target: Target) -> Iterable[Target]:
    """The problems to read for mixtures. In a batch of small fits that would outweigh the fits."""
    if len(target.axes) <= FEW:
        return [target] if target.count == 1 and isinstance(target, Target) else []
    from jaxbayes.model.groups.split import singles

    return singles(target)


def _may_scatter(target: Target, tol: float | None) -> bool:
    continuous = sum(axis.kind != "integer" for axis in target.axes)
    return continuous > 1 and (tol or MANY_AIM) >= MANY_AIM / 10


def _accept(target: Target, grid: Grid | JaxBayesError, tol: float | None) -> Grid | JaxBayesError:
    if isinstance(grid, JaxBayesError) or grid.error <= (tol or WORST_USABLE):
        return grid
    remedy = "Ask for a larger tol, or " if tol else "Try to "
    return AccuracyError(
        f"The grid reached an error of {grid.error:.1e} in {grid.evaluations:,} evaluations, short "
        f"of {tol or WORST_USABLE:.0e}. {remedy}centre and scale the data, choose "
        "parameters that are less entangled, or use NumPyro's NUTS."
    )
