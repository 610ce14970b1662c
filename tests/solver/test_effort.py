"""Answers that take a cheaper route by default are right, within the error that they state."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import linear_case
from jax.experimental.ode import odeint
from scipy import stats

import jaxbayes as jb
from jaxbayes._latent import means
from jaxbayes._model.read import read
from jaxbayes._rules import product
from jaxbayes._rules.trapezoid import rule as trapezoid
from jaxbayes._rules.trapezoid.surrogate import Surrogate
from jaxbayes._solver import methods
from jaxbayes._solver.solve import for_tables, solve
from jaxbayes._univariate.implicit import Implicit
from jaxbayes.errors import TooManyParametersError

Q = np.array([0.025, 0.5, 0.975])
SHAPES = np.array([6.0, 9.0, 14.0])


def gammas():
    x = numpyro.sample("x", dist.Gamma(SHAPES, 1.0))
    numpyro.deterministic("total", x.sum() * jnp.arange(1.0, 10))


def quantiles_of(table):
    return table.iloc[:, 2:5].to_numpy()


def test_a_table_of_predictions_from_a_few_nodes_has_three_digits():
    def model(x, y=None):
        w = numpyro.sample("w", dist.Gamma(2.0, 1.0).expand([5]).to_event(1))
        numpyro.sample("y", dist.Poisson(x * w.sum()), obs=y)
        numpyro.sample("t", dist.Exponential(x * w.sum()), obs=y)

    x = np.linspace(0.5, 4, 10)
    table = jb.fit(model, {"x": np.ones(1), "y": np.array([7])}).predict({"x": x}).summary()
    shape, rate = 10 + 7 + 1, 1 + 1 + 7  # of the sum, which is all that the data see
    counts = stats.nbinom(shape, rate / (rate + x[:, None]))
    got = quantiles_of(table.loc[[f"y[{i}]" for i in range(10)]])
    assert (counts.cdf(got) > Q - 1e-3).all()
    assert (counts.cdf(got - 1) < Q + 1e-3).all()
    times = stats.lomax(shape, scale=rate / x[:, None])
    got = quantiles_of(table.loc[[f"t[{i}]" for i in range(10)]])
    np.testing.assert_allclose(stats.norm.ppf(times.cdf(got)) - stats.norm.ppf(Q), 0, atol=5e-3)


@pytest.mark.parametrize("heavy", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_table_of_chained_outcomes_is_simulated_unless_a_moment_diverges(heavy):
    def model(x, m=None, y=None):
        w = [numpyro.sample(name, dist.Normal(0, 1)) for name in "abc"]
        m = numpyro.sample("m", dist.Normal(w[0] + w[1] * x, 1), obs=m)
        noise = dist.StudentT(2, m + w[2], 1) if heavy else dist.Normal(m + w[2], 1)
        numpyro.sample("y", noise, obs=y)

    x = np.linspace(0, 2, 8)
    predictor = jb.prior(model, {"x": x[:1], "m": x[:1], "y": x[:1]}).predict({"x": x}).predictor
    rows, sd = predictor.rows("y", np.arange(8), Q).value, np.sqrt(4 + x[:, None] ** 2)
    exact = np.full(5, np.nan) if heavy else np.r_[0, 1, stats.norm.ppf(Q)]
    np.testing.assert_allclose(rows / sd, np.tile(exact, (8, 1)), rtol=0, atol=1e-2)


def test_predictions_through_a_solver_are_those_of_its_closed_form():
    def decay(solved):
        def model(t, y=None):
            k = numpyro.sample("k", dist.LogNormal(0, 0.3))
            times = jnp.concatenate([jnp.zeros(1), t])
            mean = odeint(lambda u, _: -k * u, 1.0, times)[1:] if solved else jnp.exp(-k * t)
            numpyro.sample("y", dist.Normal(mean, 0.1), obs=y)

        post = jb.fit(model, {"t": np.array([0.5, 1.0]), "y": np.array([0.6, 0.4])})
        return [post.predict({"t": t}).summary() for t in ([0.2, 2.0], [0.3, 1.5])]

    np.testing.assert_allclose(decay(True), decay(False), atol=1e-5)


def test_elements_of_an_array_on_a_large_grid_share_one_sample(monkeypatch):
    monkeypatch.setattr(product, "LARGE", 0)
    target = read(gammas, {})
    solution, total = solve(target), target.sites.function(lambda total: total)
    exact = stats.gamma(SHAPES.sum(), scale=3)
    element = total.element(2).scalar()
    many, alone = (solution.distribution(x) for x in (element, replace(element, siblings=1)))
    assert alone.cdf_error <= product.LARGE_AIM < many.cdf_error <= 1e-3
    for one in many, alone:
        atol = 10 * one.cdf_error * exact.std()
        np.testing.assert_allclose(one.ppf(Q), exact.ppf(Q), rtol=0, atol=atol)
    sampled = for_tables(solution)
    assert sampled.has_replicates
    np.testing.assert_allclose(sampled.mean, SHAPES, rtol=0, atol=1e-3 * SHAPES.max() ** 0.5)


def test_a_costly_density_aims_lower_and_interpolates_its_marginals(monkeypatch):
    monkeypatch.setattr(methods, "FIRST_GRID_WORK", 0)
    monkeypatch.setattr(trapezoid, "WORTH_INTERPOLATING", 0)
    solution = solve(read(gammas, {}))
    assert solution.aim == 1e-3
    assert Surrogate(solution.rule.density, solution.rule.grid).error < 1e-4
    for i, shape in enumerate(SHAPES):
        marginal = solution.marginal(i)
        atol = 10 * marginal.error * shape**0.5
        np.testing.assert_allclose(marginal.ppf(Q), stats.gamma(shape).ppf(Q), rtol=0, atol=atol)


@pytest.mark.parametrize("size", [1, 3, 6])
def test_a_multivariate_normal_has_its_density_at_any_size(size):
    rng = np.random.default_rng(size)
    root, y = rng.normal(size=(size, 2 * size)), rng.normal(size=(30, size))

    def model(y):
        mean = numpyro.sample("mean", dist.Normal(0, 2))
        numpyro.sample("y", dist.MultivariateNormal(mean * jnp.ones(size), root @ root.T), obs=y)

    exact = stats.multivariate_normal(cov=np.kron(np.eye(30), root @ root.T) + 4).logpdf(y.ravel())
    assert jb.fit(model, {"y": y}).log_evidence == pytest.approx(exact, abs=1e-6)


def test_the_gain_about_a_few_of_very_many_parameters_is_refused_at_once():
    _, post, *_ = linear_case(70)
    with pytest.raises(TooManyParametersError, match=r"all 70 parameters.*Leave about out"):
        post.next_test([{"x": np.ones((1, 70))}], about="w[0]")


@pytest.mark.slow
def test_moments_that_cannot_be_computed_do_not_block_a_fit():
    """A Gaussian process under vague priors has a ridge that rounding ends before its sd does."""
    x = np.linspace(-1, 1, 25)
    y = np.random.default_rng(1).normal(x + 0.5 * (0.5 + x) ** 2 * np.sin(4 * x), 0.15)

    def process(y, prior, link):
        variance, length, noise = (link(numpyro.sample(name, prior)) for name in ("v", "l", "n"))
        cov = variance * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
        numpyro.sample(
            "y", dist.MultivariateNormal(0 * x, cov + (noise + 1e-6) * np.eye(25)), obs=y
        )

    post = jb.fit(lambda y: process(y, dist.LogNormal(0, 10), lambda v: v), {"y": y})
    logs = jb.fit(lambda y: process(y, dist.Normal(0, 10), jnp.exp), {"y": y})
    with pytest.raises(jb.AccuracyError, match="mean and sd of 'v' come from so far out"):
        post["v"].std()
    with pytest.warns(UserWarning, match="The table has nan"):
        table = post.summary()
    assert table["50%"].to_numpy() == pytest.approx(np.exp(logs.summary()["50%"]), rel=1e-2)
    assert table.loc["n", "mean"] == pytest.approx(logs.expect(lambda n: jnp.exp(n)), rel=2e-3)
    assert post.log_evidence == pytest.approx(logs.log_evidence, abs=post.error + logs.error)


@pytest.mark.slow
def test_a_proposal_that_already_fits_is_not_split():
    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 2).expand([12]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ b), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 12))
    post = jb.fit(model, {"x": x, "y": rng.logistic(x @ np.linspace(-1, 1, 12)) > 0})
    assert len(post.fitted_model.solution.rule.sample.proposal.fitted) == 1
    assert post.error <= 1e-3


def test_an_amplitude_takes_no_search_for_rare_events(monkeypatch):
    def model():
        numpyro.sample("b", dist.Normal(jnp.array([0.5, 8.0]), 1))

    post = jb.fit(model)
    monkeypatch.setattr("jaxbayes._solution.solution.Solution.within", None)
    amplitude = post.derive(lambda b: jnp.hypot(b[0], b[1]))
    assert amplitude.mean() == pytest.approx(stats.rice(np.hypot(0.5, 8)).mean(), abs=1e-5)


def test_three_axes_compile_one_kernel():
    def model():
        numpyro.sample("x", dist.Gamma(SHAPES, 1.0))

    post = jb.fit(model)
    post.summary()
    assert len(post.fitted_model.target.staged.runner._executables) == 1
    assert post["x[0]"].ppf(Q) == pytest.approx(stats.gamma(SHAPES[0]).ppf(Q), rel=1e-5)


def test_a_fit_that_must_be_smooth_is_refused_at_an_edge():
    def model(cut):
        x = numpyro.sample("x", dist.Normal().expand([2]))
        numpyro.factor("half", jnp.where(x.sum() > cut, 0.0, -jnp.inf))

    assert solve(read(model, {"cut": -1e3}), smooth=True).log_evidence == pytest.approx(0, abs=1e-6)
    with pytest.raises(jb.AccuracyError, match="not smooth"):
        solve(read(model, {"cut": 0.5}), smooth=True)


def test_crossings_on_a_large_grid_are_within_their_error_of_a_skew_product(monkeypatch):
    monkeypatch.setattr(product, "LARGE", 0)
    target = read(gammas, {})
    solution, share = solve(target), target.sites.function(lambda x: x[0] / (x[0] + x[2]))
    exact = [stats.beta(SHAPES[0], SHAPES[2]), *map(stats.gamma, SHAPES)]
    found = [solution.distribution(share.scalar()), *map(solution.marginal, range(3))]
    for one, truth, aim in zip(found, exact, [product.LARGE_AIM, 1e-5, 1e-5, 1e-5]):
        assert one.cdf_error <= aim
        atol = 10 * one.cdf_error * truth.std()
        np.testing.assert_allclose(one.ppf(Q), truth.ppf(Q), rtol=0, atol=atol)


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_a_slow_mean_of_group_effects_stops_at_three_digits_unless_asked(monkeypatch, tol):
    monkeypatch.setattr(means, "QUICK_WORK", 0)

    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(30, 10))
        x = numpyro.sample("x", dist.Gamma(2, rate).expand([4]))
        numpyro.sample("y", dist.Poisson(x), obs=y)

    y = np.array([1, 4, 0, 2])
    post = jb.fit(model, {"y": y}, tol=tol)
    exact = stats.beta(3, 6).expect(np.sqrt)  # whatever the rate is
    mean = post.expect(lambda x: jnp.sqrt(x[0] / (x[0] + x[1])))
    assert mean == pytest.approx(exact, rel=tol or 1e-3)


def test_a_jump_among_three_parameters_gets_three_digits_without_an_integral_for_each_value():
    def model():
        for name in "abc":
            numpyro.sample(name, dist.Normal(0, 1))

    stepped = jb.fit(model).derive(lambda a, b: a + 2.0 * (b < 0.3))
    x, share = np.array([-1.0, 0.5, 1.2, 3.0]), stats.norm.cdf(0.3)
    truth = share * stats.norm.cdf(x - 2) + (1 - share) * stats.norm.cdf(x)
    assert stepped.cdf(x) == pytest.approx(truth, abs=2e-3)
    assert not isinstance(stepped.distribution.estimated_cdf, Implicit)


LEVELS = np.linspace(-2, 3, 9)
CORRECT = np.array([19, 15, 25, 26, 34, 35, 39, 40, 39])


def psychometric():
    middle, width = (
        numpyro.sample("m", dist.Normal(0, 2)),
        numpyro.sample("s", dist.LogNormal(0, 0.8)),
    )
    height = 0.5 - numpyro.sample("lapse", dist.Beta(1.5, 30))
    chance = 0.5 + height * dist.Normal(middle, width).cdf(LEVELS)
    numpyro.sample("y", dist.Binomial(40, chance), obs=CORRECT)


def test_a_grid_that_all_but_meets_the_aim_is_kept_where_the_adaptive_rule_is_slow():
    post = jb.fit(psychometric)
    m, t, u = np.ix_(np.arange(-4, 4, 0.02), np.arange(-5, 3, 0.04), np.arange(-14, -0.7, 0.15))
    logs = stats.norm(0, 2).logpdf(m) + stats.norm(0, 0.8).logpdf(t)
    logs = logs + stats.beta(1.5, 30).logpdf(np.exp(u)) + u
    for level, count in zip(LEVELS, CORRECT):
        chance = 0.5 + (0.5 - np.exp(u)) * stats.norm.cdf((level - m) / np.exp(t))
        logs = logs + count * np.log(chance) + (40 - count) * np.log1p(-chance)
    weights = np.exp(logs - logs.max()) / np.exp(logs - logs.max()).sum()
    mean = (weights * np.exp(t)).sum()
    sd = np.sqrt((weights * (np.exp(t) - mean) ** 2).sum())

    assert "trapezoid" in post.method and post.evaluations < 6e6 and post.error < 2e-5
    assert (post["s"].mean(), post["s"].std()) == pytest.approx((mean, sd), abs=post.error * sd)


@pytest.mark.parametrize("method", ["quasi-Monte Carlo", "adaptive"])
def test_a_shape_that_is_slow_to_trace_is_sampled_if_it_can_be(monkeypatch, method):
    def model():
        x = numpyro.sample("x", dist.Normal().expand([3]))
        numpyro.factor("half", jnp.where(x.sum() > 0, 0.0, -jnp.inf))

    monkeypatch.setattr("jaxbayes._rules.adaptive.settings.BRIEF", 0)
    monkeypatch.setattr("jaxbayes._rules.adaptive.iterated.first_size", lambda axes: 1)
    if method == "adaptive":
        monkeypatch.setattr("jaxbayes._rules.qmc.rule.solve", lambda *_: iter(()))
    post = jb.fit(model)

    assert method in post.method
    assert post.log_evidence == pytest.approx(np.log(0.5), abs=post.error)
