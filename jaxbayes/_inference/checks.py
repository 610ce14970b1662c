"""Checks of the arguments that several questions share."""

import numbers
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import numpy as np

from jaxbayes._core.limits import check_draws
from jaxbayes.errors import JaxBayesError

MOST_LISTED = 20
"""Names in an error message."""


def probability(prob: Any) -> float:
    """The mass of an interval."""
    if not isinstance(prob, numbers.Real) or not 0 <= float(prob) <= 1:
        raise JaxBayesError(f"prob must be a number from 0 to 1, such as 0.95, not {prob!r}.")
    return float(prob)


def count(name: str, value: Any) -> int:
    """An integer that is not negative."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < 0:
        raise JaxBayesError(f"{name} must be a whole number, zero or more, not {value!r}.")
    return int(value)


def draws(n: Any, size: int = 1) -> int:
    """The number of draws, each of which has so many values."""
    check_draws(count("n", n), size)
    return int(n)


def names(given: Any) -> list[Any]:
    """One name or several, as a list."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def generator(seed: Any) -> np.random.Generator:
    """Draws always take a seed, so that the same call gives the same numbers."""
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(count("seed", seed))


def unknown(name: Any, known: Iterable[str], what: str = "site") -> JaxBayesError:
    """The error for a name that is not among the known ones."""
    names = list(known)
    listed = ", ".join(map(repr, names[:MOST_LISTED]))
    if len(names) > MOST_LISTED:
        listed += f" and {len(names) - MOST_LISTED:,} more"
    close = get_close_matches(str(name), names, 1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return JaxBayesError(f"There is no {what} {name!r}. The known ones are {listed}.{guess}")


def tolerance(tol: Any) -> float | None:
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 < float(tol) < 1):
        raise JaxBayesError(f"tol must be a number between 0 and 1, such as 1e-8, not {tol!r}.")
    return None if tol is None else float(tol)
