"""Weights on the rows of a likelihood, which drop one row or keep only a few."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxbayes.errors import JaxBayesError
from jaxbayes.model.recorder import Term

_LEAST_ROWS = 64
"""A thinned term keeps at least this many rows, to have the shape of the whole."""
_MAX_CLASSES = 8
"""An outcome with up to this many values is thinned class by class, so that rare ones survive."""


def row_weights(
    terms: Sequence[Term], rows: Mapping[str, np.ndarray], dropped: np.ndarray
) -> dict[str, np.ndarray]:
    """For each term, ``(elements, problems)``: ones, and a zero at each problem's dropped row."""
    total = sum(map(len, rows.values()))
    if dropped.ndim != 1 or not dropped.size or dropped.min() < 0 or dropped.max() >= total:
        raise JaxBayesError(f"Rows count from 0 to {total - 1}, so {dropped} cannot be dropped.")
    weights, start = {}, 0
    for term in terms:
        own = rows[term.name]
        problems = np.flatnonzero((start <= dropped) & (dropped < start + len(own)))
        weights[term.name] = np.ones((term.log_prob.size, len(dropped)))
        weights[term.name][own[dropped[problems] - start], problems] = 0
        start += len(own)
    return weights


def thinning_weights(
    terms: Sequence[Term],
    rows: Mapping[str, np.ndarray],
    outcomes: Sequence[np.ndarray],
    kept: float,
) -> dict[str, np.ndarray]:
    """For each term, weights that are zero but for about `kept` rows, and have the same total.

    The extreme outcomes are always kept, as they are the ones that bound a parameter.
    """
    rng, weights = np.random.default_rng(0), {}
    for term, outcome in zip(terms, outcomes):
        own = rows[term.name]
        weights[term.name] = weight = np.zeros(term.log_prob.size)
        values = outcome.ravel()[own] if outcome.size == weight.size else np.zeros(len(own))
        classes = (
            np.unique(values) if np.unique(values[:1000]).size <= _MAX_CLASSES else np.empty(0)
        )
        strata = [own[values == c] for c in classes] if 0 < len(classes) <= _MAX_CLASSES else [own]
        for stratum in strata:
            share = max(kept * len(stratum) / len(own), kept / (2 * len(strata)), _LEAST_ROWS)
            chosen = rng.choice(stratum, min(len(stratum), int(share)), replace=False)
            weight[chosen] = len(stratum) / max(len(chosen), 1)
        if len(own):
            ends = own[[values.argmin(), values.argmax()]]
            weight[ends] = np.maximum(weight[ends], 1)
    return weights
