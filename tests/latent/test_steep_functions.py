"""Functions of an EC50 that also jump, bend or use a latent variable, against a plain grid.

Their second moments come from the plateau of no effect, where the posterior has next to no mass.
"""

from contextlib import nullcontext
from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ordinary_rules
from scipy.special import expit, ndtr

import jaxbayes as jb
from benchmarks.datasets import compound
from benchmarks.models import compound as model

HILL, SIGMA, TOP = 0.6, 8.0, 100.0


def panels(edges):
    """Gauss-Legendre nodes and weights between each two edges."""
    nodes, weights = np.polynomial.legendre.leggauss(6)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


@cache
def exact(seed):
    """Nodes of the EC50, slope and noise, their weights, and the upper level's mean and sd."""
    y, dose = compound(seed)["y"], compound(seed)["dose"]
    x, dx = panels(np.r_[-12:-4:1.0, -4:3:0.1, 3:40:1.0])
    log_hill, dh = panels(np.log(HILL) + np.arange(-8, 11) * 0.3)
    log_sigma, ds = panels(np.log(SIGMA) + np.arange(-7, 9) * 0.3)
    x, log_hill, sigma = np.ix_(x, log_hill, np.exp(log_sigma))
    f = expit(np.log(10) * np.exp(log_hill)[..., None] * (np.log10(dose) - x[..., None]))
    n, f1, f2, fy, w = len(y), f.sum(axis=-1), (f * f).sum(axis=-1), f @ y, sigma**-2
    a, b, c = (n - 2 * f1 + f2) * w + 1 / 20**2, (f1 - f2) * w, f2 * w + 1 / 30**2
    u, v, det = (y.sum() - fy) * w, fy * w + 100 / 30**2, a * c - b * b
    logs = (c * u * u - 2 * b * u * v + a * v * v) / det - y @ y * w - np.log(det)
    logs = logs / 2 - (n - 1) * np.log(sigma) - 2 * log_hill**2 - sigma**2 / 200
    logs -= (x + 0.5) ** 2 / 8
    weights = np.exp(logs - logs.max()) * dx[:, None, None] * dh[:, None] * ds
    top = (a * v - b * u) / det, np.sqrt(a / det)
    return 10**x, np.exp(log_hill), sigma, weights / weights.sum(), *top


FACTORS = {
    "level": (lambda ec50, top: ec50 * top, lambda hill, sigma, m, s: (m, m * m + s * s)),
    "high level": (
        lambda ec50, top: ec50 * (top > TOP),
        lambda hill, sigma, m, s: (ndtr((m - TOP) / s),) * 2,
    ),
    "low noise": (
        lambda ec50, sigma: ec50 * (sigma < SIGMA),
        lambda hill, sigma, m, s: (sigma < SIGMA,) * 2,
    ),
    "shallow": (
        lambda ec50, hill: ec50 * (hill < HILL),
        lambda hill, sigma, m, s: (hill < HILL,) * 2,
    ),
    "doubled if shallow": (
        lambda ec50, hill: ec50 * (1 + (hill < HILL)),
        lambda hill, sigma, m, s: (1 + (hill < HILL), 1 + 3 * (hill < HILL)),
    ),
    "kink": (
        lambda ec50, sigma: ec50 * jnp.maximum(sigma, SIGMA),
        lambda hill, sigma, m, s: (np.maximum(sigma, SIGMA), np.maximum(sigma, SIGMA) ** 2),
    ),
}
"""Each function, and the first two conditional moments of what multiplies its EC50."""


def moments(seed, name):
    ec50, hill, sigma, weights, *top = exact(seed)
    first, second = FACTORS[name][1](hill, sigma, *top)
    mean = (weights * ec50 * first).sum()
    return mean, np.sqrt((weights * ec50**2 * second).sum() - mean**2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "name", "rules"),
    [
        (1, "level", nullcontext),
        (31, "level", nullcontext),
        (1, "high level", nullcontext),
        (1, "kink", nullcontext),
        (31, "low noise", nullcontext),
        (9, "low noise", nullcontext),
        (18, "low noise", nullcontext),
        (1, "shallow", nullcontext),
        (10, "doubled if shallow", nullcontext),
        (2, "shallow", ordinary_rules),
        (5, "shallow", ordinary_rules),
        (8, "doubled if shallow", ordinary_rules),
    ],
)
def test_the_moments_count_the_plateau(seed, name, rules):
    with rules():
        quantity = jb.fit(model, compound(seed)).derive(FACTORS[name][0])
    mean, sd = moments(seed, name)
    assert (quantity.mean(), quantity.std()) == pytest.approx((mean, sd), abs=2e-3 * sd)
