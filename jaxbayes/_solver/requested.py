"""Solve as a user asked: by sampling, on an explicit grid, or by the method that suits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxbayes._model.target import Target
from jaxbayes._solution.solution import Solution
from jaxbayes._solver.explicit import solve_on_box
from jaxbayes._solver.problems import Tick
from jaxbayes._solver.solve import solve, solve_each
from jaxbayes.errors import USE_NUTS, AccuracyError, JaxBayesError, TooManyParametersError


class Options(NamedTuple):
    """What a user asked of a fit, which every refit follows too."""

    tol: float | None = None
    grid: Mapping[str, Any] | None = None
    seed: int | None = None
    """That of the chains, if sampling was asked for."""
    quiet: bool = False
    """Whether later questions show no progress bar. It is not part of the stored recipe."""


def solve_as_asked(
    target: Target, options: Options, tick: Tick | None = None
) -> tuple[Target, Solution]:
    """The solution, with the target in the coordinates of its nodes."""
    if options.grid is not None:
        return solve_on_box(target, options.grid, tick)
    if options.seed is None or not target.axes:
        try:
            return target, solve(target, tol=options.tol, tick=tick)
        except (AccuracyError, TooManyParametersError) as refusal:
            refusal.args = (f"{str(refusal).removesuffix(USE_NUTS).rstrip()} {USE_NUTS}",)
            raise
    from jaxbayes._solver.sampled import solve_by_sampling  # which other fits need not import

    return target, solve_by_sampling(target, options.tol, options.seed, tick)


def solve_each_as_asked(batch: Target, options: Options) -> list[Solution | JaxBayesError]:
    """The solution of each problem of a batch, or the reason why it has none."""
    if options.grid is None and options.seed is None:
        return solve_each(batch, tol=options.tol)
    return [solve_as_asked(batch.single(i), options)[1] for i in range(batch.count)]
