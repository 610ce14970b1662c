"""Errors and diagnostics of means over chains of draws, which have shape (..., chains, steps).

The variance of a mean is that of the draws over their effective number. The effective number and
the split r-hat are NumPyro's. Here they are also applied to ranks, which need no finite variance.

Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization, folding, and
localization: an improved R-hat for assessing convergence of MCMC". Johnson (1978), "Modified t
tests and confidence intervals for asymmetrical populations".
"""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

from jaxbayes._numerics.arrays import VALUES_AT_ONCE, blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._numerics.qmc import CONFIDENCE, SCRAMBLES
from jaxbayes._numerics.threads import in_threads

BATCHES = 250
"""A chain is averaged down to about this many batches, whose autocorrelation is quicker to find."""
TAILS = 0.05, 0.95
"""The quantiles whose effective sample size is that of the tails."""


class Diagnostics(NamedTuple):
    """Arrays with an element for each scalar."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


@ignore_fp_errors
def mean_of(x: np.ndarray, *, skewed: bool = True) -> Estimate:
    """The means (k,) of quantities (k, chains, steps), with four standard errors.

    A run that saw too little of a long tail also understates its error. So for a quantity that may
    be ``skewed``, the four is raised by the first term of the Cornish-Fisher series of Student's t.
    Many chains show the error by their own spread, which gives due credit to quasi-random draws.
    """
    if x.shape[1] >= SCRAMBLES:
        means = x.mean(axis=2)
        return Estimate(
            means.mean(axis=1), CONFIDENCE * means.std(axis=1, ddof=1) / x.shape[1] ** 0.5
        )
    mean, length = x.mean(axis=(1, 2)), max(1, x.shape[2] // BATCHES)
    count = x.shape[2] // length
    batches = x[..., : count * length].reshape(*x.shape[:2], count, length) @ np.full(
        length, 1 / length
    )
    batches -= mean[:, None, None]
    size = np.minimum(_effective_size(batches), x.shape[1] * count)
    sd = batches.std(axis=(1, 2))
    z = batches / sd[:, None, None]
    skewness = np.nan_to_num(np.abs((z * z * z).mean(axis=(1, 2))) / np.sqrt(size))
    multiple = CONFIDENCE + skewed * np.minimum(skewness, 1) * (2 * CONFIDENCE**2 + 1) / 6
    return Estimate(mean, multiple * sd / np.sqrt(size))


@ignore_fp_errors
def moments_of(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The means and sds (k,), and the worse error of the two, in sds."""
    mean, sd, error = x.mean(axis=(1, 2)), x.std(axis=(1, 2)), np.zeros(len(x))
    for block in _blocks(x):
        z = (x[block] - mean[block, None, None]) / sd[block, None, None]
        error[block] = np.maximum(mean_of(z).error, mean_of(z * z).error / 2)
    return mean, sd, np.where(sd == 0, 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))


@ignore_fp_errors
def diagnose(x: np.ndarray) -> Diagnostics:
    """Those of quantities (k, chains, steps). One that is constant counts as perfectly mixed."""
    half = x.shape[2] // 2

    def split(block: np.ndarray) -> Diagnostics:
        return _diagnose(np.concatenate([x[block, :, :half], x[block, :, -half:]], axis=1))

    parts = in_threads(split, _blocks(x))
    return Diagnostics(*map(np.concatenate, zip(*parts)))


def _diagnose(x: np.ndarray) -> Diagnostics:
    low, median, high = np.quantile(x, [TAILS[0], 0.5, TAILS[1]], axis=(1, 2), keepdims=True)
    bulk, folded = _normal_scores(x), _normal_scores(np.abs(x - median))
    r_hats = (gelman_rubin(np.moveaxis(scores, 0, -1)) for scores in (bulk, folded))
    tails = (_effective_size(1.0 * (x <= end)) for end in (low, high))
    r_hat = np.nan_to_num(np.fmax(*r_hats), nan=1.0, posinf=np.inf)
    return Diagnostics(r_hat, _effective_size(bulk), np.minimum(*tails))


def _normal_scores(x: np.ndarray) -> np.ndarray:
    """Blom's, of each quantity's ranks. Ties share their mean rank."""
    scores = np.zeros(x.shape)
    for row, values in zip(scores, x):
        _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks = np.cumsum(counts) - (counts - 1) / 2
        row[:] = ndtri((ranks - 3 / 8) / (values.size + 1 / 4))[index].reshape(row.shape)
    return scores


def _effective_size(x: np.ndarray) -> np.ndarray:
    """Chains that alternate can beat independent draws, but are held to Stan's limit."""
    size, count = effective_sample_size(np.moveaxis(x, 0, -1)), x.shape[1] * x.shape[2]
    most = count * np.log10(count)
    return np.where(np.isnan(size), count, np.where(size > 0, np.minimum(size, most), most))


def _blocks(x: np.ndarray) -> list[np.ndarray]:
    return blocks(len(x), VALUES_AT_ONCE, x.shape[1] * x.shape[2])
