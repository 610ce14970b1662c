"""Curves whose two levels are Gaussian given three other parameters, against a plain grid."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import ordinary_rules
from jax.nn import sigmoid
from numpyro import deterministic, factor, sample
from scipy.special import expit

import jaxbayes as jb
from benchmarks.datasets import compound
from benchmarks.models import compound as model

ACTIVE, WEAK, INACTIVE, CURVED = 1, 3, 31, 147
LEVELS = [0.025, 0.5, 0.975]


@cache
def plate():
    return jb.fit_many(model, {seed: compound(seed) for seed in (ACTIVE, WEAK, INACTIVE, CURVED)})


def log_likelihood(xp, y, f, sigma):
    """Up to a constant, with the two levels integrated in closed form. f is (..., rows)."""
    n, f1, f2, fy, w = len(y), f.sum(axis=-1), (f * f).sum(axis=-1), f @ y, sigma**-2
    a, b, c = (n - 2 * f1 + f2) * w + 1 / 20**2, (f1 - f2) * w, f2 * w + 1 / 30**2
    u, v, det = (y.sum() - fy) * w, fy * w + 100 / 30**2, a * c - b * b
    squares = (c * u * u - 2 * b * u * v + a * v * v) / det - y @ y * w
    return (squares - xp.log(det)) / 2 - n * xp.log(sigma)


def without_levels(dose, y):
    log_ec50, hill = (
        sample("log_ec50", dist.Normal(-0.5, 2)),
        sample("hill", dist.LogNormal(0, 0.5)),
    )
    deterministic("ec50", 10**log_ec50)
    f = sigmoid(np.log(10) * hill * (jnp.log10(dose) - log_ec50))
    factor("y", log_likelihood(jnp, y, f, sample("sigma", dist.HalfNormal(10))))


@cache
def exact(seed):
    """Nodes of the log EC50, and their weights."""
    y, dose = compound(seed)["y"], compound(seed)["dose"]
    t = np.linspace(-3.3, 4, 2400)
    centre = {ACTIVE: -0.74, 8: -1.7}.get(seed, 1.4)
    x, log_hill = centre + np.sinh(t) * np.cosh(t / 4), np.linspace(-3, 3, 61)
    f = expit(np.log(10) * np.exp(log_hill)[:, None] * (np.log10(dose) - x[:, None, None]))
    total = sum(
        np.exp(log_likelihood(np, y, f, sigma) - 2 * log_hill**2 - sigma**2 / 200).sum(1) * sigma
        for sigma in np.exp(np.linspace(0, 4.5, 46))
    )
    weights = total * np.exp(-((x + 0.5) ** 2) / 8) * np.gradient(x)
    return x, weights / weights.sum()


@pytest.mark.parametrize("seed", [ACTIVE, WEAK, INACTIVE, CURVED])
def test_a_plate_is_integrated_on_grids_within_its_errors(seed):
    post, (x, weights) = plate()[seed], exact(seed)
    assert "2 effects integrated exactly" in post.method
    assert post.error <= 1e-3
    sd = np.sqrt(weights @ (x - weights @ x) ** 2)
    assert post["log_ec50"].mean() == pytest.approx(weights @ x, abs=post.error * sd)
    assert post["log_ec50"].std() == pytest.approx(sd, rel=post.error)
    quantiles = np.interp(LEVELS, weights.cumsum() - weights / 2, x)
    np.testing.assert_allclose(np.log10(post["ec50"].ppf(LEVELS)), quantiles, atol=1e-2 * sd)


@pytest.mark.parametrize("seed", [ACTIVE, 8, WEAK, INACTIVE])
def test_the_moments_of_an_ec50_count_the_plateau_of_no_effect(seed):
    """Even for the active compound, it holds three quarters of the variance."""
    ec50, (x, weights) = jb.fit(model, compound(seed))["ec50"], exact(seed)
    mean = weights @ 10**x
    assert ec50.mean() == pytest.approx(mean, rel=1e-3)
    assert ec50.std() == pytest.approx(np.sqrt(weights @ (10**x - mean) ** 2), rel=1e-3)


def test_only_the_axis_that_aliases_gets_a_short_step():
    post = jb.fit(model, compound(19))
    (grid,) = post.fitted_model.solution.rule.outer.level.nodes.grids
    (x, weights), (of_ec50, *others) = exact(19), grid.shape.steps
    assert 2 * of_ec50 < min(others)
    mean, draws = weights @ x, post.sample(20_000, seed=0)
    sd = np.sqrt(weights @ (x - mean) ** 2)
    assert post["log_ec50"].mean() == pytest.approx(mean, abs=post.error * sd)
    for name in ("log_ec50", "hill", "sigma"):
        shares = (draws[name][:, None] < post[name].ppf(LEVELS)).mean(axis=0)
        assert shares == pytest.approx(LEVELS, abs=0.012)


@pytest.mark.parametrize("seed", [0, 18, WEAK])
def test_draws_from_coarse_grids_have_the_tails_of_the_marginals(seed):
    post, levels = jb.fit(model, compound(seed)), np.array([0.001, 0.025, 0.975, 0.999])
    assert post.fitted_model.solution.rule.outer.level.nodes.grids[0].shape.step > 0.6
    draws = post.sample(count := 400_000, seed=0)
    for name in ("log_ec50", "hill", "sigma"):
        shares = (draws[name][:, None] < post[name].ppf(levels)).mean(axis=0)
        assert (np.abs(shares - levels) < 4 * np.sqrt(levels * (1 - levels) / count)).all()
        assert draws[name].std() == pytest.approx(post[name].std(), rel=0.01)


def test_data_sets_share_derivatives_and_not_answers():
    alone, among = jb.fit(model, compound(WEAK)), plate()[WEAK]
    assert (alone.log_evidence, alone["top"].mean()) == (among.log_evidence, among["top"].mean())
    one, other = (plate()[x].fitted_model.solution.factorisation.coupled for x in (ACTIVE, WEAK))
    assert one.derivatives is other.derivatives


def test_a_rare_event_of_three_hyperparameters():
    x, weights = exact(WEAK)
    mass = np.interp(3.5, x, (weights[::-1].cumsum()[::-1] - weights / 2))
    assert mass < 1e-3
    assert plate()[WEAK].prob(lambda log_ec50: log_ec50 > 3.5) == pytest.approx(mass, rel=1e-2)


@pytest.mark.parametrize(("form", "seed"), [(model, ACTIVE), (model, 8), (without_levels, ACTIVE)])
def test_the_other_rules_count_that_plateau_too(form, seed):
    with ordinary_rules():
        ec50, (x, weights) = jb.fit(form, compound(seed))["ec50"], exact(seed)
    sd = np.sqrt(weights @ (10**x - weights @ 10**x) ** 2)
    assert ec50.std() == pytest.approx(sd, rel=3e-3)


def test_a_tolerance_of_three_digits_holds_for_later_questions():
    ec50 = jb.fit(model, compound(WEAK), tol=1e-3)["ec50"]
    assert ec50.error <= 1e-3
    assert ec50.interval(0.95) == pytest.approx(plate()[WEAK]["ec50"].interval(0.95), rel=1e-3)
