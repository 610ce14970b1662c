"""The table of means, sds and quantiles that every ``summary`` gives."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes._inference import checks
from jaxbayes._inference.marginal import Marginal
from jaxbayes._numerics.estimate import Estimate
from jaxbayes.errors import AccuracyError, user_stack_level

if TYPE_CHECKING:
    import pandas as pd


def levels(prob: float) -> np.ndarray:
    """The probabilities at the ends of an equal-tailed interval, with the median between them."""
    tail = (1 - checks.probability(prob)) / 2
    return np.array([tail, 0.5, 1 - tail])


def labels(q: np.ndarray) -> list[str]:
    return [f"{100 * level:.10g}%" for level in q]


def blank(count: int, q: np.ndarray) -> Estimate:
    """Rows of a mean, an sd and the quantiles, each with one error, that are yet to be found."""
    return Estimate(np.full((count, 2 + len(q)), np.nan), np.zeros(count))


def stacked(parts: Iterable[Estimate], q: np.ndarray) -> Estimate:
    return Estimate(*map(np.concatenate, zip(blank(0, q), *parts)))


def rows(marginals: Iterable[Marginal], q: np.ndarray) -> Estimate:
    return stacked((_row(marginal, q) for marginal in marginals), q)


def _row(marginal: Marginal, q: np.ndarray) -> Estimate:
    """Moments that cannot be computed leave a gap in the table, and not a table without rows."""
    quantiles = marginal.ppf(q)
    try:
        moments, error = (marginal.mean(), marginal.std()), marginal.error
    except AccuracyError as refusal:
        warn_of_gap(marginal.name, refusal)
        moments, error = (np.nan, np.nan), marginal.distribution.cdf_error
    return Estimate(np.array([[*moments, *quantiles]]), np.array([error]))


def warn_of_gap(name: str, refusal: AccuracyError) -> None:
    warnings.warn(f"The table has nan for {name!r}. {refusal}", stacklevel=user_stack_level())


def frame(table: Estimate, index: Any, q: np.ndarray, tol: float | None = None) -> "pd.DataFrame":
    """The rows as users get them. A band's have no moments."""
    import pandas as pd

    error = float(table.error.max(initial=0))
    if tol and not error <= tol:
        raise AccuracyError(
            f"The table reached an error of {error:.1e}, short of tol={tol:g}. Ask for a larger "
            "one, or give each fit this tol and no grid."
        )
    columns = ["mean", "sd", *labels(q)][-table.value.shape[1] :]
    result = pd.DataFrame(table.value, index=index, columns=columns)
    result.attrs["error"] = error
    return result
