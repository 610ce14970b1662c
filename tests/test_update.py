"""Updating, from a posterior or from the prior, equals one fit of all the rows."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from textbook import ANSWERS, FLIGHTS, assert_matches, challenger, coin, compilations, o_rings

import jaxbayes as jb


def strength(reading=None, normal=False):
    x = numpyro.sample("x", dist.Uniform(0.9, 1.1))
    noise = dist.Normal(x, 0.15 / 3**0.5) if normal else dist.Uniform(x - 0.15, x + 0.15)
    numpyro.sample("reading", noise, obs=reading)


def line(x, y=None):
    a, b = numpyro.sample("a", dist.Normal(0, 40)), numpyro.sample("b", dist.Normal(0, 3))
    numpyro.sample("y", dist.Normal(a + b * x, 0.5), obs=y)


@pytest.mark.parametrize("noise", ["uniform", "normal"])
def test_each_step_of_the_strength_tests(noise):
    post = jb.prior(strength, {"normal": noise == "normal"})
    for step, reading in enumerate([1.05, 1.10, 1.15], 1):
        post, key = post.update({"reading": [reading]}), f"strength.{noise}.after{step}"
        got = {"mean": post["x"].mean(), "sd": post["x"].std(), "log_evidence": post.log_evidence}
        for name, value in got.items():
            unit = 1 if name == "log_evidence" else got["sd"]
            assert value == pytest.approx(ANSWERS[f"{key}.{name}"], abs=1e-6 * unit)


@pytest.mark.parametrize("batches", [[[3], [0], [5], [1], [4], [2]], [[5, 4], [0, 1, 2, 3]]])
def test_any_order_and_batching_keeps_the_correlation(batches):
    x, y = 300.0 + 3 * np.arange(6), np.array([10.2, 11.4, 11.9, 13.3, 13.8, 15.1])
    post = jb.prior(line)
    for rows in batches:
        post = post.update({"x": x[rows], "y": y[rows]})
    design, spread = np.column_stack([np.ones(6), x]), np.diag([1600.0, 9.0])
    cov = np.linalg.inv(design.T @ design * 4 + np.linalg.inv(spread))
    evidence = stats.multivariate_normal(cov=design @ spread @ design.T + np.eye(6) / 4).logpdf(y)
    assert post.log_evidence == pytest.approx(evidence, abs=1e-6)
    assert post.cov().to_numpy() == pytest.approx(cov, rel=2e-6)


def test_later_data_may_move_the_posterior_by_fifty_sds():
    first = jb.fit(coin, {"flips": 2000, "heads": 200})
    post = first.update({"flips": 100_000, "heads": 60_000})
    assert post["p"].mean() - first["p"].mean() > 50 * first["p"].std()
    assert_matches(post["p"], stats.beta(60_201, 41_801))


def test_one_row_at_a_time_hardly_compiles():
    post = challenger().update({"x": [60.0], "failures": [1]})
    with compilations() as seen:
        for x in np.linspace(55, 80, 20):
            post = post.update({"x": [x], "failures": [0]})
    assert len(seen) <= 2


def test_impossible_data_leave_the_old_posterior_usable():
    post = jb.fit(strength, {"reading": [1.05]})
    with pytest.raises(jb.ImpossibleDataError):
        post.update({"reading": [2.0]})
    assert post.update({"reading": [1.1]})["x"].mean() == pytest.approx(1.025, abs=1e-7)


def test_centring_inside_the_model_is_refused():
    post = jb.fit(lambda x, y=None: line(x - x.mean(), y), {"x": [1.0, 2, 4], "y": [1.0, 2, 3]})
    with pytest.raises(jb.DataError, match="own mean"):
        post.update({"x": [9.0], "y": [5.0]})
    with pytest.raises(jb.DataError, match="own mean"):
        post.predict({"x": [9.0]})


def test_the_prior_predicts_and_must_be_proper():
    prediction = jb.prior(line).predict({"x": [10.0]})
    assert_matches(prediction["y[0]"], stats.norm(0, np.sqrt(1600 + 900 + 0.25)))
    with pytest.raises(jb.DataError, match="'x'"):
        jb.prior(line).predict()
    with pytest.raises(jb.ImproperPosteriorError, match="proper prior"):
        jb.prior(o_rings, FLIGHTS)
