"""Marginals, means, events and draws of the sites, and of a user's functions of them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxbayes._core.limits import WORST_USABLE
from jaxbayes._inference import branches, checks
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._inference.marginal import Marginal
from jaxbayes._model.elements import Elements
from jaxbayes._model.expression import Expression
from jaxbayes._model.structure.branches import decided_by_nan, may_branch
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._univariate.base import MOMENTS, Distribution
from jaxbayes._univariate.discrete import Discrete
from jaxbayes.errors import AccuracyError, JaxBayesError

MOST_SPLIT = 16
"""The largest array whose elements are split at their branches, which costs integrals for each."""
WORTH_SPLITTING = 3.0
"""A mean that misses the aim by this factor is tried again, split at its common branches too."""
ROUGHEST = 0.5
"""The relative error above which not even the first digit of a probability is known."""
ROUGHEST_FROM_DRAWS = 2.0
"""The same for a share of draws, which has such an error if it is of about eight."""


def marginal(fitted: FittedModel, name: str) -> Marginal:
    """The marginal of a scalar site, or of one element of a site."""
    if (position := fitted.labels.positional(name)) not in fitted.marginals:
        fitted.marginals[position] = _marginal(fitted, position)
    return fitted.marginals[position]


def _marginal(fitted: FittedModel, position: str) -> Marginal:
    target, solution = fitted.target, fitted.solution
    name = fitted.labels.shown(position)
    if position in target.names:
        row = target.names.index(position)
        known = row not in solution.unknown

        def value(points: np.ndarray) -> np.ndarray:
            return target.sites.parameter(row)(points)

        def accept(error: float, part: str) -> None:
            if part == MOMENTS and not known:
                raise AccuracyError(
                    f"The mean and sd of {name!r} come from so far out in its tail that they "
                    "cannot be computed. Use its quantiles, or the moments of its logarithm."
                )

        return Marginal(
            name,
            lambda: replace(solution.marginal(row, value), accept=accept),
            lambda n, rng: target.values(solution.draw(n, rng))[row],
            (solution.mean[row], solution.sd[row]) if known else None,
        )
    site = target.sites.locate(name)[0]
    if target.sites[site].role == "observed":
        raise JaxBayesError(
            f"The site {site!r} is observed, so it has no posterior. Use predict() for new values "
            f"of it. The parameters are {fitted.shown_names[: checks.MOST_LISTED]}."
        )
    return of_function(fitted, name, target.sites.scalar(name))


def distribution_of(
    fitted: FittedModel,
    function: Callable[[np.ndarray], np.ndarray],
    discrete: bool,
    levels: tuple[float, ...],
) -> Distribution:
    """The distribution of a scalar function. One with a few levels is found through their rank."""
    if discrete or not levels:
        return fitted.solution.distribution(function, discrete=discrete)
    values = np.array(levels)
    between = (values[1:] + values[:-1]) / 2
    rank = fitted.solution.distribution(
        lambda at: np.searchsorted(between, function(at)) + 0.0, discrete=True
    )
    return _table(
        values, rank.density(np.arange(len(values), dtype=float)), rank.estimated_cdf.error
    )


def _table(values: np.ndarray, mass: np.ndarray, error: float) -> Distribution:
    return Distribution.known(Discrete(values, mass, error, complete=True))


def _distribution(fitted: FittedModel, x: Expression) -> Distribution:
    """As `distribution_of`, with due weight for any branch that is seldom taken."""
    levels, solution = x.levels, fitted.solution
    if not branches.rare_branches(fitted, x):
        return distribution_of(fitted, x, x.discrete, levels)
    if levels and (mass := branches.means(fitted, x, lambda v: np.equal.outer(levels, v) + 0.0)):
        return _table(
            np.array(levels), mass.value.clip(0), max(mass.error.sum(), solution.least_error)
        )

    def expect(powers: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        return branches.means(fitted, x, powers) or solution.expect(lambda at: powers(x(at)))

    distribution = distribution_of(fitted, x, x.discrete, levels)
    return replace(distribution, find_moments=lambda: solution.moments(x, expect))


def of_function(fitted: FittedModel, name: str, function: Expression) -> Marginal:
    x = _scalar(function, "Pick one element, or use expect for the mean of an array.")
    refuse_nan(fitted, x(fitted.solution.probes), repr(name))
    far_tail = partial(fitted.solution.far_tail, x)
    return Marginal(
        name,
        lambda: fitted.checked(name, replace(_distribution(fitted, x), far_tail=far_tail)),
        lambda n, rng: x(fitted.solution.draw(n, rng)),
    )


def refuse_nan(fitted: FittedModel, values: np.ndarray, what: str) -> None:
    """Raise if any of the values ``(..., n)`` at the probes is NaN, and say at what point."""
    bad = np.flatnonzero(np.isnan(values).reshape(-1, values.shape[-1]).any(axis=0))
    if len(bad):
        points, target = fitted.solution.probes[:, bad], fitted.target
        point = target.values(points)[:, target.log_density(points).argmax()]
        where = ", ".join(
            f"{n} = {v:.6g}" for n, v in zip(fitted.shown_names[: checks.MOST_LISTED], point)
        )
        raise JaxBayesError(
            f"The value of {what} is NaN where the posterior has mass, as at {where}. "
            "Define it there too, for example with jnp.where."
        )


def _scalar(x: Expression, remedy: str) -> Expression:
    if x.size != 1:
        raise JaxBayesError(
            f"The function must return a scalar, but it has shape {x.shape}. {remedy}"
        )
    return x.scalar()


def name_of(f: Callable[..., Any]) -> str:
    return getattr(f, "__name__", "").replace("<lambda>", "") or "derived"


def derive(fitted: FittedModel, f: Callable[..., Any]) -> Marginal:
    return of_function(fitted, name_of(f), fitted.target.sites.function(f))


def prob(fitted: FittedModel, event: Callable[..., Any]) -> float:
    return _probability(fitted, fitted.target.sites.event(event))


def _probability(fitted: FittedModel, event: Expression) -> float:
    event = _scalar(event, "Join its elements with jnp.all or jnp.any.")
    undecided = decided_by_nan(event, fitted.solution.probes)
    refuse_nan(fitted, np.where(undecided, np.nan, 0), "what the event compares")
    mass, error = fitted.solution.probability(event.margin())
    fitted.accept(float(error), "The probability")
    if fitted.solution.draws and error > ROUGHEST_FROM_DRAWS * mass:
        raise AccuracyError(
            f"The probability is below {mass + error:.0e}, but too few draws fall in the event for "
            "it to be estimated. Fit with a small tol for more draws."
        )
    if fitted.solution.refinable and error > ROUGHEST * mass:
        raise AccuracyError(
            f"The probability is below {mass + error:.0e}, but the event is too rare and too "
            "intricate for any digit of it to be given. Ask about fewer parameters at a time."
        )
    return float(mass)


@ignore_fp_errors
def expect(fitted: FittedModel, f: Callable[..., Any]) -> Any:
    x = fitted.target.sites.function(f)
    if x.is_boolean and not x.shape:
        return np.float64(_probability(fitted, x))
    elements = x.elements
    size = typical_sizes(fitted, elements, "the function")
    size = size + x.is_boolean  # each of many chances is held to an absolute error
    mean, error = np.full((2, x.size), np.nan)
    split = x.size <= MOST_SPLIT and (x.is_boolean or may_branch(x))
    for i in range(x.size if split else 0):
        if x.is_boolean:
            mean[i], error[i] = fitted.solution.probability(x.element(i).margin())
        elif apart := branches.means(fitted, x.element(i), lambda v: v[None]):
            (mean[i],), (error[i],) = apart
    rest = np.flatnonzero(np.isnan(mean))
    mean[rest], error[rest] = fitted.solution.means(
        lambda at, members: elements(at, rest[members]), len(rest), arbitrary=True
    )
    # A common branch is a step or a kink, which some rules sum less well than they do its sides.
    allowed = WORTH_SPLITTING * fitted.aim if split else fitted.tol or WORST_USABLE
    short = np.flatnonzero(error > allowed * size).tolist()
    for i in short if short and may_branch(x) and not (split and x.is_boolean) else ():
        apart = branches.means(fitted, x.element(i), lambda v: v[None], every=True)
        if apart and apart.error[0] < error[i]:
            (mean[i],), (error[i],) = apart
    relative = np.where(np.isfinite(mean) & (error > 0), error / np.fmax(size, np.abs(mean)), 0)
    fitted.accept(relative.max(initial=0), "The mean")
    return mean.reshape(x.shape)[()]


def typical_sizes(fitted: FittedModel, elements: Elements, what: str) -> np.ndarray:
    """The rough mean size of each element, none of which may be NaN where there is mass."""
    sizes, (points, weights) = np.empty(elements.count), fitted.solution.sketch
    for members in blocks(elements.count):
        refuse_nan(fitted, elements(fitted.solution.probes[:, None], members), what)
        sizes[members] = np.abs(elements(points[:, None], members)) @ weights
    return sizes


@ignore_fp_errors
def covariance(fitted: FittedModel) -> tuple[np.ndarray, np.ndarray]:
    """The covariances and correlations of the scalars, which are nan beside an sd that diverges."""
    (cov, error), sd = fitted.solution.covariance(), fitted.solution.sd
    fitted.accept(error, "The covariance")
    corr = np.where(np.outer(sd, sd) > 0, cov / np.outer(sd, sd), np.nan).clip(-1, 1)
    np.fill_diagonal(corr, np.where(np.isnan(np.diag(corr)), np.nan, 1))
    return cov, corr


def sample(
    fitted: FittedModel, n: int, seed: Any, sites: Iterable[str] | None
) -> dict[str, np.ndarray]:
    points = fitted.solution.draw(checks.draws(n), checks.generator(seed))
    return fitted.target.sites.at(points, None if sites is None else checks.names(sites))
