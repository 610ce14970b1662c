"""Many data sets at once."""

import pickle
from itertools import pairwise
from unittest import mock

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import FLIGHTS, linear, o_rings, ordinary_rules, vague_normal
from scipy import integrate, stats

import jaxbayes as jb
from jaxbayes._rules.qmc import importance


def test_unequal_lengths_and_scales_match_the_closed_form():
    rng = np.random.default_rng(0)
    samples = [rng.normal(i, 10.0 ** (i % 7 - 3), 8 + i % 30) for i in range(60)]
    posts = jb.fit_many(vague_normal, ({"y": y} for y in samples))
    table = posts.summary(0.9)
    assert len(posts) == 60 and not posts.errors
    for i, y in enumerate(samples):
        mu = stats.t(len(y) - 1, y.mean(), stats.sem(y))
        exact = [mu.mean(), mu.std(), *mu.ppf([0.05, 0.5, 0.95])]
        assert table.loc[i, "mu"].tolist() == pytest.approx(exact, abs=1e-5 * mu.std())
        sigma = np.sqrt(stats.invgamma((len(y) - 1) / 2, scale=y.var() * len(y) / 2).ppf(0.95))
        assert table.loc[(i, "sigma"), "95%"] == pytest.approx(
            sigma, abs=1e-5 * posts[i]["sigma"].std()
        )


def test_each_is_a_whole_posterior():
    frame = pd.DataFrame(FLIGHTS)
    posts, alone = jb.fit_many(o_rings, [frame[:21], frame[1:]]), jb.fit(o_rings, frame[1:])
    post = pickle.loads(pickle.dumps(posts))[-1]
    assert post.log_evidence == pytest.approx(alone.log_evidence, abs=2e-6)
    chances = [each.predict({"x": [31]})["failures[0]"].pmf(0) for each in (post, alone)]
    assert chances[0] == pytest.approx(chances[1], abs=2e-6)


def test_a_bad_data_set_is_named_and_the_others_are_kept():
    def model(y):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Uniform(0, 5))), obs=y)

    datasets = [{"y": [1.0, 2.0]}, {"y": [1.0, np.nan]}, {"y": [1.0, 9.0]}, {"y": [4.0, 3.0]}]
    with pytest.warns(UserWarning, match=r"positions \[1, 2\]"):
        posts = jb.fit_many(model, datasets)
    with pytest.raises(jb.ImpossibleDataError, match=r"Data set 2: .*'y'"):
        posts[2]
    assert list(posts.fitted) == [0, 3] and type(posts.errors[1]) is jb.DataError
    means = [np.log(5 / top) / (1 / top - 1 / 5) for top in (2, np.nan, np.nan, 4)]
    np.testing.assert_allclose(posts.summary()["mean"], means, atol=1e-6)


def test_odd_collections():
    assert jb.fit_many(vague_normal, []).summary().empty
    with pytest.raises(jb.JaxBayesError, match="sequence of data sets"):
        jb.fit_many(vague_normal, {"y": [1.0, 2.0]})


@pytest.mark.parametrize("size", [1, 2])
def test_a_needle_in_a_mixture_prior_is_found_for_every_data_set(size):
    means, sds = np.array([[0.0], [0.7]]).repeat(size, 1), np.array([[3.0], [1e-6]])

    def model(y):
        parts = dist.Normal(means, sds).to_event(1)
        b = numpyro.sample("b", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), parts))
        numpyro.sample("y", dist.Normal(b, 1.0), obs=y)

    readings = np.random.default_rng(0).normal(size=(3, size))
    for y, post in zip(readings, jb.fit_many(model, [{"y": y} for y in readings])):
        exact = stats.norm(means, np.hypot(sds, 1)).pdf(y).prod(axis=1).mean()
        assert post.log_evidence == pytest.approx(np.log(exact), abs=1e-6)


def test_data_sets_with_kinks_are_one_batch():
    def model(y):
        numpyro.sample("y", dist.Laplace(numpyro.sample("m", dist.Normal(0, 3)), 0.5), obs=y)

    readings = np.random.default_rng(0).normal(size=(4, 5))
    with mock.patch("jaxbayes._api.many.fit_target", side_effect=AssertionError("alone")):
        posts = jb.fit_many(model, [{"y": y} for y in readings])
    for y, post in zip(readings, posts):

        def joint(m, y=y):
            return stats.norm(0, 3).pdf(m) * stats.laplace(m, 0.5).pdf(y).prod()

        exact = sum(integrate.quad(joint, *ends)[0] for ends in pairwise([-9, *np.sort(y), 9]))
        assert post.log_evidence == pytest.approx(np.log(exact), abs=1e-6)


def test_larger_fits_equal_those_alone_and_keep_few_points(monkeypatch):
    monkeypatch.setattr(importance, "KEPT_COORDINATES", 2**16)
    rng = np.random.default_rng(0)
    sets = [{"x": rng.normal(size=(9, 4)), "y": rng.normal(size=9)} for _ in range(5)]
    with ordinary_rules():
        posts, last = jb.fit_many(linear, sets), jb.fit(linear, sets[-1])
    samples = [post.fitted_model.solution.rule.sample for post in posts]
    assert not any(sample._kept.pieces for sample in samples)
    pd.testing.assert_frame_equal(posts[-1].summary(), last.summary(), check_exact=True)
    for data, post in zip(sets, posts):
        exact = stats.multivariate_normal(cov=9 * data["x"] @ data["x"].T + np.eye(9))
        assert post.log_evidence == pytest.approx(exact.logpdf(data["y"]), abs=1e-3)


def test_many_data_sets_of_four_parameters_are_one_batch_that_none_keeps():
    rng = np.random.default_rng(1)
    sets = [{"x": rng.normal(size=(n, 4)), "y": rng.normal(size=n)} for n in range(9, 21)]
    with ordinary_rules(), mock.patch("jaxbayes._api.many.fit_target", side_effect=AssertionError):
        posts = jb.fit_many(linear, sets)
    for data, post in zip(sets, posts):
        exact = stats.multivariate_normal(cov=9 * data["x"] @ data["x"].T + np.eye(len(data["y"])))
        assert post.log_evidence == pytest.approx(exact.logpdf(data["y"]), abs=2 * post.error)
        assert post.fitted_model.solution.rule.sample.density is post.fitted_model.target
    x, y = sets[-1].values()
    covariance = np.linalg.inv(x.T @ x + np.eye(4) / 9)
    medians = pickle.loads(pickle.dumps(posts[-1])).summary()["50%"].to_numpy()
    assert np.abs((medians - covariance @ x.T @ y) / np.diag(covariance) ** 0.5).max() < 5e-3
