"""Jumps and kinks among the hyperparameters, on which two grids may agree and both be wrong.

The truth is a plain fine grid, with the jump on the edge of a cell.
"""

from functools import cache

import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from scipy.stats import norm

import jaxbayes as jb
from benchmarks.datasets import compound
from benchmarks.models import compound as curve
from jaxbayes._latent.joint import NO_VARIABLES
from jaxbayes._latent.kinks import has_kink

SE = np.array([0.2, 0.15, 0.3, 0.25, 0.1, 0.35, 0.2])
Y = np.array([-0.6, -0.1, 0.3, -0.8, -0.3, -0.2, 0.1])
CUTS = [0.15, 0.22, 0.25, 0.27, 0.3, 0.38]


def trials(se, y=None):
    mu, tau = sample("mu", dist.Normal(0, 1)), sample("tau", dist.HalfNormal(0.5))
    deterministic("bonus", mu + 0.3 * (tau < 0.25))
    with plate("trial", len(se)):
        sample("y", dist.Normal(sample("effect", dist.Normal(mu, tau)), se), obs=y)


@cache
def fitted():
    return jb.fit(trials, {"se": SE, "y": Y})


@cache
def exact():
    """Cells of mu and tau, their masses, and the mean and sd of the first effect in each."""
    mu, tau = np.ix_(np.arange(-3, 3, 0.005) + 0.0025, np.arange(0, 3, 0.005) + 0.0025)
    logs = sum(norm.logpdf(y, mu, np.hypot(tau, se)) for y, se in zip(Y, SE))
    weights = np.exp(logs - mu**2 / 2 - 2 * tau**2)
    variance = 1 / (SE[0] ** -2 + tau**-2)
    mean = variance * (Y[0] / SE[0] ** 2 + mu / tau**2)
    return mu, tau, weights / weights.sum(), mean, np.sqrt(variance)


@pytest.mark.parametrize("cut", CUTS)
def test_two_conditions_at_once(cut):
    (mu, tau, weights, mean, sd), post = exact(), fitted()
    truth = (weights * (mu > -0.2) * (tau < cut)).sum()
    assert post.prob(lambda mu, tau: (mu > -0.2) & (tau < cut)) == pytest.approx(truth, abs=1e-3)
    truth = (weights * norm.sf(-0.4, mean, sd) * (tau < cut)).sum()
    found = post.prob(lambda effect, tau: (effect[0] > -0.4) & (tau < cut))
    assert found == pytest.approx(truth, abs=1e-3)


@pytest.mark.parametrize("cut", CUTS)
def test_a_quantity_with_a_jump(cut):
    (mu, tau, weights, mean, sd), post = exact(), fitted()
    step = 0.3 * (tau < cut)
    shared = post.derive(lambda mu, tau: mu + 0.3 * (tau < cut))
    assert shared.mean() == pytest.approx((weights * (mu + step)).sum(), abs=4e-4)
    assert shared.cdf(0.0) == pytest.approx((weights * (mu + step < 0)).sum(), abs=2e-3)
    mixed = post.derive(lambda effect, tau: effect[0] + 0.3 * (tau < cut))
    assert mixed.mean() == pytest.approx((weights * (mean + step)).sum(), abs=6e-4)
    truth = (weights * norm.cdf(-0.3, mean + step, sd)).sum()
    assert mixed.cdf(-0.3) == pytest.approx(truth, abs=2e-3)


@pytest.mark.parametrize("cut", [0.22, 0.27])
def test_a_count_of_conditions(cut):
    _, tau, weights, mean, sd = exact()
    count = fitted().derive(lambda effect, tau: 1 * (effect[0] > -0.4) + 1 * (tau < cut))
    truth = (weights * norm.sf(-0.4, mean, sd) * (tau < cut)).sum()
    assert count.pmf(2) == pytest.approx(truth, abs=3e-3)


def test_a_site_with_a_jump_in_a_table():
    mu, tau, weights, *_ = exact()
    bonus = mu + 0.3 * (tau < 0.25)
    mean = (weights * bonus).sum()
    sd = np.sqrt((weights * (bonus - mean) ** 2).sum())
    tables = fitted().summary(sites=["bonus"]), fitted().predict({"se": SE}).summary()
    for table in tables:
        assert [*table.loc["bonus", ["mean", "sd"]]] == pytest.approx([mean, sd], abs=4e-3 * sd)


@pytest.mark.parametrize("level", [0.44, 0.48, 0.5, 0.53])
def test_a_jump_near_the_centre_of_three_hyperparameters(level):
    post = jb.fit(curve, compound(18))
    cut, high = post["sigma"].ppf(level), post["hill"].ppf(0.8)
    below = post.prob(lambda hill, sigma: (hill > high) & (sigma < cut))
    draws = post.sample(500_000, seed=0)
    share = ((draws["hill"] > high) & (draws["sigma"] < cut)).mean()
    assert below == pytest.approx(share, abs=2e-3)
    assert post.expect(lambda sigma: 1.0 * (sigma < cut)) == pytest.approx(level, abs=1e-3)


def test_what_counts_as_a_kink():
    def function(x):
        mu, log_tau = x[:2]
        smooth = [mu * log_tau, np.exp(60 * mu), 0 * mu + 1e9, np.exp(-(mu**2) / 0.1)]
        rough = [mu > -0.2, np.abs(mu + 0.3), np.maximum(mu, log_tau + 1), np.tanh(80 * mu + 16)]
        return np.array(smooth + rough, float)

    found = has_kink(fitted().fitted_model.solution.rule._joint, function, NO_VARIABLES)
    assert found.tolist() == [False] * 4 + [True] * 4
