"""Every call on a sampled posterior, against the closed forms of a regression on 20 predictors."""

import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib import pyplot as plt
from scipy import stats

import jaxbayes as jb
from jaxbayes._api.storage.record import record_of, restore

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 20)) + 0.5
Y = X.sum(axis=1) + RNG.normal(size=150)


def regression(x, y=None, scale=3.0):
    w = numpyro.sample("w", dist.Normal(0, scale).expand([x.shape[1]]))
    numpyro.deterministic("total", w.sum())
    numpyro.sample("y", dist.Normal(x @ w, 1), obs=y)


def exact(x, y, scale=3.0):
    """The mean, covariance and log evidence."""
    cov = np.linalg.inv(x.T @ x + np.eye(x.shape[1]) / scale**2)
    marginal = stats.multivariate_normal(cov=scale**2 * x @ x.T + np.eye(len(y)))
    return cov @ x.T @ y, cov, marginal.logpdf(y)


MEAN, COV, LOG_EVIDENCE = exact(X, Y)
SD = np.sqrt(np.diag(COV))


@pytest.fixture(scope="module")
def post():
    return jb.fit(regression, {"x": X, "y": Y}, method="nuts")


def assert_fits(post, mean, cov, log_evidence):
    table, sd = post.summary(), np.sqrt(np.diag(cov))
    assert (abs(table["mean"] - mean) < post.error * sd).all()
    assert (abs(table["sd"] - sd) < post.error * sd).all()
    assert abs(post.log_evidence - log_evidence) < post.error < 0.12


def test_the_summary_and_diagnostics(post):
    assert_fits(post, MEAN, COV, LOG_EVIDENCE)
    assert list(post.diagnostics) == ["r_hat", "ess_bulk", "ess_tail", "error"]
    assert post.diagnostics["r_hat"].max() <= 1.01 and post.diagnostics["ess_tail"].min() >= 400
    assert post.summary().loc["w[3]", "97.5%"] == pytest.approx(post["w[3]"].ppf(0.975))
    assert "NUTS" in repr(post) and len(post.grid.log_weights) == 4000
    assert jb.prior(lambda: numpyro.sample("a", dist.Normal())).diagnostics is None


def test_marginals_of_parameters_and_functions(post):
    total = stats.norm(MEAN.sum(), np.sqrt(COV.sum()))
    for got, true in [(post["w[0]"], stats.norm(MEAN[0], SD[0])), (post["total"], total)]:
        assert 0.03 < got.error < 0.1 and abs(got.mean() - true.mean()) < got.error * true.std()
        np.testing.assert_allclose(got.interval(), true.interval(0.95), atol=0.2 * true.std())
        np.testing.assert_allclose(got.hdi(), [true.interval(0.95)], atol=0.3 * true.std())
        assert got.pdf(true.mean()) == pytest.approx(true.pdf(true.mean()), rel=0.15)
        assert abs(got.mode() - true.mean()) < 0.5 * true.std()
    assert post.derive(lambda w: w.sum()).std() == post["total"].std()
    assert post["w[0]"].ppf([0, 1]).tolist() == [-np.inf, np.inf]


def test_means_events_and_the_mode(post):
    assert (abs(post.expect(lambda w: w) - MEAN) < post.error * SD).all()
    assert post.prob(lambda w: w[0] > MEAN[0] + SD[0]) == pytest.approx(0.1587, abs=0.03)
    np.testing.assert_allclose(post.corr(), COV / np.outer(SD, SD), atol=0.1)
    np.testing.assert_allclose(post.mode()["w"], MEAN, atol=1e-4)
    with pytest.raises(jb.AccuracyError, match="too few draws"):
        post.prob(lambda w: w[0] > MEAN[0] + 6 * SD[0])
    with pytest.raises(jb.AccuracyError, match="no digit"):
        post.expect(lambda w: np.e ** (10 * (w[0] - MEAN[0]) / SD[0]))


def test_draws_do_not_repeat_until_all_are_given(post):
    every = np.sort(post.grid.nodes["w"][:, 0])
    np.testing.assert_array_equal(np.sort(post.sample(4000, seed=0)["w"][:, 0]), every)
    assert [len(post.sample(n, seed=0)["total"]) for n in (0, 5000)] == [0, 5000]


def test_predictions(post):
    new = X[:3] * 3
    table, sd = post.predict({"x": new}).summary(), np.sqrt(1 + np.diag(new @ COV @ new.T))
    np.testing.assert_allclose(table["97.5%"].filter(like="y"), new @ MEAN + 1.96 * sd, atol=0.15)
    gain = post.next_test([{"x": new[:1]}])["information_gain"]
    assert gain.iloc[0] == pytest.approx(np.log(sd[0]), abs=0.05)
    band = post.band(lambda w, t: w[0] * t, [1.0, 2.0])
    np.testing.assert_allclose(band["50%"], MEAN[0] * np.array([1, 2]), atol=0.2 * SD[0])


def test_leave_one_out_refits_a_row_that_decides_a_parameter():
    x = X.copy()
    x[:, 0] = 3.0 * (np.arange(150) == 0)
    y = x.sum(axis=1) + np.random.default_rng(1).normal(size=150)
    loo = jb.fit(regression, {"x": x, "y": y}, method="nuts").loo()
    precision = np.linalg.inv(9 * x @ x.T + np.eye(150))
    true = stats.norm(0, np.diag(precision) ** -0.5).logpdf(precision @ y / np.diag(precision))
    assert 0 in loo.refitted and loo.pareto_k[0] > 0.5 and not len(loo.unreliable)
    assert (abs(loo.pointwise - true) < loo.error).all() and abs(loo.elpd - true.sum()) < 0.7


def test_leave_one_out_names_more_rows_than_it_will_refit():
    post = jb.fit(regression, {"x": X[:20], "y": Y[:20]}, method="nuts")
    with pytest.warns(UserWarning, match="Pareto k is over 0.7"):
        assert len(post.loo().unreliable) > 8
    assert "Pareto k" in jb.compare({"few": post}).loc["few", "note"]


def test_comparing_and_averaging_and_many_fits(post):
    many = jb.fit_many(
        regression, [{"x": X, "y": Y, "scale": s} for s in (3.0, 2.8)], method="nuts"
    )
    fits = dict(enumerate(many))
    ratio = np.exp(LOG_EVIDENCE - exact(X, Y, 2.8)[2])
    assert jb.compare(fits).loc[0, "probability"] == pytest.approx(ratio / (1 + ratio), abs=0.01)
    average = jb.average(fits).predict({"x": X[:1]})
    assert average["y[0]"].mean() == pytest.approx(X[0] @ MEAN, abs=0.05)
    np.testing.assert_allclose(many.summary().loc[0], post.summary(), atol=0.03)


@pytest.mark.slow
def test_changed_posteriors_are_sampled_too(post):
    more = post.update({"x": X[:10], "y": Y[:10]})
    assert_fits(more, *exact(np.r_[X, X[:10]], np.r_[Y, Y[:10]]))
    mean, cov, log_evidence = exact(X[:, 1:], Y - X[:, 0])
    assert_fits(
        post.condition(**{"w[0]": 1.0}), mean, cov, log_evidence + stats.norm(0, 3).logpdf(1)
    )
    moves = post.sensitivity(power=4)["likelihood_sd"]
    np.testing.assert_allclose(moves, -0.5, atol=0.1)


def test_storing(post, tmp_path):
    post.save(tmp_path / "post")
    later = restore(record_of(post.fitted_model) | {"code": "of another release"})
    for copy in jb.load(tmp_path / "post"), pickle.loads(pickle.dumps(post)), later:
        assert copy.summary().equals(post.summary()) and copy.diagnostics.equals(post.diagnostics)


def test_exports_and_plots(post):
    exported = post.to_arviz(draws=10_000)
    chains = post.grid.nodes["w"].reshape(4, 1000, 20)
    np.testing.assert_array_equal(exported["posterior"]["w"], chains)
    assert post.to_arviz(draws=400)["log_likelihood"]["y"].shape == (4, 100, 150)
    x, height = jb.plot.marginal(post, "w[0]").lines[0].get_data()
    assert np.trapezoid(height, x) == pytest.approx(1, abs=0.02)
    plt.close("all")
    with pytest.raises(jb.JaxBayesError, match="itself from MCMC"):
        jb.cross_check(post)
