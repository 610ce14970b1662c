"""Predictions, against conjugate closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import (
    ANSWERS,
    FALSE_ALARM,
    LEVELS,
    assert_matches,
    challenger,
    coin,
    compilations,
    linear_case,
    vague_normal,
)
from numpyro.contrib.control_flow import scan
from scipy import integrate, stats

import jaxbayes as jb


def test_the_launch_at_31_degrees():
    prediction = challenger().predict({"x": [31]})
    exact = [ANSWERS[f"challenger.pmf31.k{k}"] for k in range(7)]
    assert list(prediction) == ["failures[0]", "theta[0]"]
    assert prediction["failures[0]"].pmf(range(7)) == pytest.approx(exact, abs=1e-6)
    assert prediction["failures[0]"].sf(0) == pytest.approx(
        ANSWERS["challenger.at_least_one"], abs=1e-6
    )


def test_a_summary_agrees_with_the_marginals_and_compiles_nothing():
    post = challenger()
    with compilations() as seen:
        prediction = post.predict(pd.DataFrame({"x": [31, 53, 70, 81], "other": list("abcd")}))
        table = prediction.summary()
    assert not seen
    for i, x in enumerate([31, 53, 70, 81]):
        exact = [
            ANSWERS[f"challenger.theta{x}.{key}"] for key in ("mean", "sd", "q025", "q500", "q975")
        ]
        assert table.loc[f"theta[{i}]"].tolist() == pytest.approx(exact, abs=1e-5 * exact[1])
        count = prediction[f"failures[{i}]"]
        own = [count.mean(), count.std(), *count.ppf([0.025, 0.5, 0.975])]
        assert table.loc[f"failures[{i}]"].tolist() == pytest.approx(own, abs=1e-6)


@pytest.mark.parametrize("n", [50, 3, 2])
def test_the_t_predictive_and_its_missing_moments(n):
    y = np.random.default_rng(n).normal(5, 2, n)
    scale = y.std(ddof=1) * np.sqrt(1 + 1 / n)
    got, exact = jb.fit(vague_normal, {"y": y}).predict()["y"], stats.t(n - 1, y.mean(), scale)
    assert_matches(got, exact if n > 2 else stats.cauchy(y.mean(), scale), unit=scale)
    assert got.pdf(y) == pytest.approx(exact.pdf(y), abs=1e-6 / scale)


def test_a_far_tail_keeps_its_digits():
    _, post, mean, cov = linear_case(2)
    exact = stats.norm(mean.sum(), np.sqrt(cov.sum() + 1))
    got = post.predict({"x": [[1.0, 1.0]]})["y[0]"]
    assert got.sf(exact.isf(1e-14)) == pytest.approx(1e-14, rel=1e-5, abs=0)
    assert got.hdi(0.9) == [pytest.approx(exact.interval(0.9), abs=1e-5 * exact.std())]


@pytest.mark.parametrize(
    ("d", "noise", "aim"), [(1, 1e-5, 1e-6), (2, 1e-3, 1e-6), (3, 1.0, 1e-6), (5, 1.0, 1e-3)]
)
def test_any_noise_at_any_length(d, noise, aim):
    _, post, mean, cov = linear_case(d)
    x = np.random.default_rng(0).normal(size=(700, d))
    exact = stats.norm(x[543] @ mean, np.sqrt(x[543] @ cov @ x[543] + noise**2))
    assert_matches(post.predict({"x": x, "noise": noise})["y[543]"], exact, aim)


def test_a_continuous_summary():
    _, post, mean, cov = linear_case(2)
    x = np.random.default_rng(1).normal(size=(30, 2))
    centre, sd = x @ mean, np.sqrt(np.einsum("ij,jk,ik->i", x, cov, x) + 1)
    exact = np.column_stack(
        [centre, sd, stats.norm.ppf([0.05, 0.5, 0.95], centre[:, None], sd[:, None])]
    )
    assert post.predict({"x": x}).summary(0.9).to_numpy() == pytest.approx(exact, abs=1e-6)


def counts(exposure, y=None):
    rate = numpyro.sample("rate", dist.Gamma(2, 1))
    numpyro.sample("y", dist.Poisson(rate * exposure), obs=y)


@pytest.mark.parametrize("exposure", [1.0, 1e3, 1e6])
def test_counts_of_any_size(exposure):
    got = jb.fit(counts, {"exposure": 1.0, "y": [3, 4]}).predict({"exposure": exposure})["y"]
    exact = stats.nbinom(9, 3 / (3 + exposure))
    assert_matches(got, exact)
    assert got.pmf(exact.ppf(LEVELS)) == pytest.approx(exact.pmf(exact.ppf(LEVELS)), rel=1e-5)


@pytest.mark.parametrize("flips", [5, 400])
def test_the_beta_binomial(flips):
    got = jb.fit(coin, {"flips": 10, "heads": 3}).predict({"flips": flips})["heads"]
    assert_matches(got, stats.betabinom(flips, 4, 8))


def test_a_censored_site_predicts_the_value_itself():
    def life(load, hours, running):
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
        censored = dist.RightCensoredDistribution(dist.Exponential(rate * load), running)
        numpyro.sample("hours", censored, obs=hours)

    data = {"load": [1.0, 1, 1], "hours": [3.0, 1, 2], "running": [True, False, False]}
    prediction = jb.fit(life, data).predict({"load": [2.0]})
    assert_matches(prediction["hours[0]"], stats.lomax(4, scale=3.5))
    draws = prediction.sample(5000, seed=0)["hours"][:, 0]
    assert stats.kstest(draws, stats.lomax(4, scale=3.5).cdf).pvalue > FALSE_ALARM


@pytest.mark.parametrize("kind", ["left", "interval"])
def test_other_censoring(kind):
    def model(y):
        noise, no = dist.Normal(numpyro.sample("m", dist.Normal(0, 1)), 1), np.zeros(len(y), bool)
        left = dist.LeftCensoredDistribution(noise, no)
        fn = left if kind == "left" else dist.IntervalCensoredDistribution(noise, no, no)
        numpyro.sample("y", fn, obs=y)

    post = jb.fit(model, {"y": [0.0, 1.0] if kind == "left" else [[0.0, 1.0], [1.0, 2.0]]})
    got = post.predict()
    assert [got["y[1]"].mean(), got["y[1]"].var()] == pytest.approx(
        [post["m"].mean(), post["m"].var() + 1], abs=1e-6
    )
    assert got.sample(3, seed=0)["y"].shape == (3, 2)


def test_a_support_that_depends_on_a_parameter():
    def model(y=None):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Pareto(1.0, 2.0))), obs=y)

    got = jb.fit(model, {"y": [1.0, 2.0, 3.0]}).predict()["y"]
    assert got.ppf([0, 0.5, 0.975, 1]) == pytest.approx([0, 1.8, 3 / 0.15**0.2, np.inf], abs=1e-5)
    assert got.mean() == pytest.approx(1.875, abs=1e-6)


POSITIVE = dist.LogNormal(0.5, 0.2)
FAMILIES = {
    "von Mises": (lambda t: dist.VonMises(0.0, t), lambda t: stats.vonmises(t)),
    "Student": (lambda t: dist.StudentT(4.0, t), lambda t: stats.t(4, t)),
    "Weibull": (lambda t: dist.Weibull(t, 1.5), lambda t: stats.weibull_min(1.5, scale=t)),
    "truncated": (
        lambda t: dist.TruncatedNormal(t, 2.0, low=1.0),
        lambda t: stats.truncnorm((1 - t) / 2, np.inf, t, 2),
    ),
    "log-logistic": (
        lambda t: dist.TransformedDistribution(
            dist.Logistic(jnp.log(t), 0.2), dist.transforms.ExpTransform()
        ),
        lambda t: stats.fisk(5, scale=t),
    ),
    "beta-binomial": (lambda t: dist.BetaBinomial(t, 2.0, 50), lambda t: stats.betabinom(50, t, 2)),
    "negative binomial": (
        lambda t: dist.NegativeBinomial2(9 * t, 3.0),
        lambda t: stats.nbinom(3, 1 / (1 + 3 * t)),
    ),
    "geometric": (
        lambda t: dist.Geometric(logits=-jnp.log(3 * t)),
        lambda t: stats.geom(1 / (1 + 3 * t), -1),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families_against_quadrature(family):
    ours, theirs = FAMILIES[family]
    prior = jb.prior(lambda y=None: numpyro.sample("y", ours(numpyro.sample("t", POSITIVE)), obs=y))
    got = prior.predict()["y"]
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    given, weights = [theirs(t) for t in np.exp(0.5 + 0.2 * z)], weights / weights.sum()
    x = got.ppf(LEVELS)
    exact = weights @ [each.cdf(x) for each in given]
    assert got.cdf(x) == pytest.approx(exact, abs=1e-6)
    if got.discrete:
        assert (exact >= LEVELS).all() and (
            weights @ [each.cdf(x - 1) for each in given] < LEVELS
        ).all()
    else:
        assert exact == pytest.approx(LEVELS, abs=1e-6)
    if family != "von Mises":
        mean = weights @ [each.mean() for each in given]
        sd = np.sqrt(weights @ [each.var() + (each.mean() - mean) ** 2 for each in given])
        assert [got.mean(), got.std()] == pytest.approx([mean, sd], abs=1e-6 * sd)


@pytest.mark.parametrize(
    "family", [lambda t: dist.Weibull(2.0, t), lambda t: dist.Geometric(logits=-t)]
)
def test_a_conditional_mean_that_outgrows_a_lognormal_leaves_no_mean(family):
    """They are 2 Gamma(1 + 1 / t) and exp(t), whose logs grow exponentially in log t."""

    def model(y=None):
        numpyro.sample("y", family(numpyro.sample("t", POSITIVE)), obs=y)

    assert jb.prior(model).predict()["y"].mean() == np.inf


def test_mixtures_categories_and_vectors():
    def model(k=None, v=None, m=None, z=None):
        t = numpyro.sample("t", dist.Normal(0, 1))
        numpyro.sample("k", dist.OrderedLogistic(t, jnp.array([-1.0, 1.0])), obs=k)
        numpyro.sample("v", dist.MultivariateNormal(t * jnp.array([1, 2]), jnp.eye(2)), obs=v)
        parts = dist.Normal(t + jnp.array([-9.0, 9.0]), 1.0)
        numpyro.sample("m", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), parts), obs=m)
        numpyro.sample("z", dist.ZeroInflatedPoisson(0.25, jnp.exp(t / 3)), obs=z)

    got = jb.prior(model).predict()

    def mean(f):
        return integrate.quad(lambda t: f(t) * stats.norm.pdf(t), -12, 12)[0]

    assert got["k"].pmf(0) == pytest.approx(mean(lambda t: stats.logistic.cdf(-1 - t)), abs=1e-6)
    assert got["z"].cdf(0) == pytest.approx(
        0.25 + 0.75 * mean(lambda t: np.exp(-np.exp(t / 3))), abs=1e-6
    )
    assert_matches(got["v[1]"], stats.norm(0, 5**0.5))
    pieces = [stats.norm(centre, 2**0.5).interval(0.9) for centre in (-9, 9)]
    np.testing.assert_allclose(got["m"].hdi(0.9), pieces, atol=1e-5)


def test_an_outcome_that_depends_on_another():
    def model(u=None, v=None):
        m = numpyro.sample("m", dist.Normal(0, 1))
        u = numpyro.sample("u", dist.Normal(m, 1), obs=u)
        numpyro.sample("v", dist.Normal(2 * u, 1), obs=v)

    prediction = jb.fit(model, {"u": 1.0, "v": 2.0}).predict()
    assert_matches(prediction["v"], stats.norm(1, 7**0.5))
    draws = prediction.sample(20_000, seed=0)
    assert stats.kstest(draws["v"] - 2 * draws["u"], "norm").pvalue > FALSE_ALARM


def test_a_long_chain_of_outcomes_falls_back_on_draws():
    def walk(steps, y=None):
        drift = numpyro.sample("drift", dist.Normal(0, 1))

        def step(level, seen):
            level = numpyro.sample("y", dist.Normal(level + drift, 1), obs=seen)
            return level, None

        scan(step, 0.0, y, length=steps)

    got = jb.fit(walk, {"steps": 3, "y": [1.0, 2.0, 4.0]}).predict({"steps": 14})["y[13]"]
    assert 1e-3 < got.error < 1e-2
    assert_matches(got, stats.norm(14, np.sqrt(14 + 14**2 / 4)), 2 * got.error)


def test_a_known_group_and_a_new_one():
    def model(group, groups, y=None):
        with numpyro.plate("groups", groups):
            effect = numpyro.sample("effect", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(effect[group], 1), obs=y)

    post = jb.fit(model, {"group": [0, 1], "groups": 2, "y": [1.0, 2.0]})
    prediction = post.predict({"group": [1, 2], "groups": 3})
    assert_matches(prediction["y[0]"], stats.norm(1, 1.5**0.5))
    assert_matches(prediction["y[1]"], stats.norm(0, 2**0.5))
    with pytest.raises(jb.DataError, match=r"'group'.*out of range in row 1"):
        post.predict({"group": [1, 2]})


def test_joint_draws_share_their_parameters():
    _, post, mean, cov = linear_case(2)
    x = np.array([[3.0, 0.0], [3.0, 0.5]])
    draws = post.predict({"x": x}).sample(30_000, seed=2)["y"]
    z = np.linalg.solve(np.linalg.cholesky(x @ cov @ x.T + np.eye(2)), (draws - x @ mean).T)
    assert stats.kstest((z * z).sum(axis=0), stats.chi2(2).cdf).pvalue > FALSE_ALARM
    assert challenger().predict({"x": [31]}).sample(3, seed=0)["failures"].dtype == np.int64


def with_gaps(x, y, seen):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(slope * x, 1), obs=y, obs_mask=seen)


def with_residuals(x, y, n):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    numpyro.deterministic("residual", y - slope * x)
    with numpyro.plate("rows", n), numpyro.handlers.mask(mask=~jnp.isnan(y)):
        numpyro.sample("y", dist.Normal(slope * x, 1), obs=y)


def with_numpy(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    if y is not None:
        numpyro.sample("y", dist.Normal(slope * np.asarray(x), 1), obs=np.asarray(y))


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (with_gaps, {"x": [1.0, 1, 1, 1], "y": [1.0, 2, 1, 0], "seen": [True, True, True, False]}),
        (with_residuals, {"x": [1.0, 1, 1, 1], "y": [np.nan, 1, 2, 1], "n": 4}),
        (with_numpy, {"x": [1.0, 1, 1], "y": [1.0, 2, 1]}),
    ],
)
def test_ways_of_writing_a_model(model, data):
    prediction = jb.fit(model, data).predict({"x": [0.0, 2.0]})
    assert list(prediction) == ["y[0]", "y[1]"]
    assert_matches(prediction["y[1]"], stats.norm(2, 2**0.5))


def test_bad_inputs():
    post = jb.fit(
        lambda x, exposure, y=None: counts(x * exposure, y),
        {"x": [1.0, 2], "exposure": [2.0, 1], "y": [3, 4]},
    )
    for data, words in [
        ({"x": [1.0]}, "also needs 'exposure'"),
        ({"x": [1.0, np.nan], "exposure": 1.0}, "'x' is NaN in row 1"),
        ({"z": [1.0]}, "no argument 'z'"),
        (pd.DataFrame({"X": [1.0]}), "misspelt"),
        ({"x": ["cold"], "exposure": 1.0}, "text"),
    ]:
        with pytest.raises(jb.DataError, match=words):
            post.predict(data)
    with pytest.raises(jb.JaxBayesError, match="invalid arguments"):
        post.predict({"x": [-1.0], "exposure": 1.0}).summary()
    with pytest.raises(jb.JaxBayesError, match=r"'y\[0\]', 'y\[1\]'"):
        post.predict()["y"]
    assert post.predict().get("z") is None


def test_a_changed_model_never_answers():
    noise = [1.0]

    def model(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0, 1)), noise[0]), obs=y)

    post = jb.fit(model, {"y": 1.0})
    earlier = post.predict()
    noise[0] = 5.0
    assert earlier["y"].var() == pytest.approx(1.5, abs=1e-6)
    for ask in (post.predict, lambda: earlier.sample(1, seed=0), lambda: post.update({"y": 0.0})):
        with pytest.raises(jb.JaxBayesError, match="changed"):
            ask()


@pytest.mark.parametrize("exposure", [1e9, 1e10, 1e13])
def test_a_count_beyond_any_integer_axis_is_a_negative_binomial(exposure):
    def model(exposure, k=None):
        rate = numpyro.sample("rate", dist.Gamma(1, 1))
        numpyro.sample("k", dist.Poisson(exposure * rate), obs=k)

    k = jb.fit(model, {"exposure": 1.0, "k": 9}).predict({"exposure": exposure})["k"]
    exact, q = stats.nbinom(10, 2 / (2 + exposure)), [0.025, 0.5, 0.975]
    assert [k.mean(), k.std()] == pytest.approx([exact.mean(), exact.std()], rel=1e-5)
    assert k.ppf(q) == pytest.approx(stats.gamma(10, scale=exposure / 2).ppf(q), rel=1e-4)


def unknown_normal(n, y=None):
    mu, sd = numpyro.sample("mu", jb.dist.Flat()), numpyro.sample("sd", jb.dist.ScalePrior())
    with numpyro.plate("rows", n):
        numpyro.sample("y", dist.Normal(mu, sd), obs=y)


def test_a_heavy_tail_keeps_its_digits():
    y, at = np.array([9.8, 10.4, 10.1, 9.5, 10.9]), np.array([20, 55, 60, 70, 1000])
    got = jb.fit(unknown_normal, {"n": 5, "y": y}).predict()["y[0]"]
    exact = stats.t(4, y.mean(), y.std(ddof=1) * 1.2**0.5)
    np.testing.assert_allclose(got.sf(at), exact.sf(at), rtol=1e-5)


def test_an_absurd_number_of_new_rows_is_refused():
    post = jb.fit(unknown_normal, {"n": 5, "y": np.arange(5.0)})
    with pytest.raises(jb.JaxBayesError, match="at most 100,000,000 rows"):
        post.predict({"n": 10**10})


def test_a_count_that_feeds_another_is_predicted_from_a_sample():
    def model(x, k=None, y=None):
        rate, p = numpyro.sample("rate", dist.Gamma(2, 1)), numpyro.sample("p", dist.Beta(2, 2))
        k = numpyro.sample("k", dist.Poisson(rate * x), obs=k)
        numpyro.sample("y", dist.Binomial(k, p), obs=y)

    post = jb.fit(model, {"x": [1.0, 2, 3], "k": [4, 7, 13], "y": [1, 3, 4]})
    got = post.predict({"x": [5.0]})["y[0]"]
    assert got.mean() == pytest.approx(5 * 26 / 7 * 10 / 28, abs=3 * got.error * got.std())


def test_a_tail_that_no_node_reaches():
    def model(y=None):
        numpyro.sample("y", dist.Exponential(numpyro.sample("rate", dist.Gamma(1, 1))), obs=y)

    got, at = jb.fit(model, {"y": np.full(7, 2.0)}).predict()["y[0]"], np.array([1e4, 1e5])
    np.testing.assert_allclose(got.sf(at), stats.lomax(8, scale=15).sf(at), rtol=1e-3)


def test_the_error_covers_the_quantiles_of_an_outcome_of_a_count():
    def model(t, k=None, y=None):
        rate, b = numpyro.sample("rate", dist.Gamma(2, 1)), numpyro.sample("b", dist.Normal(0, 3))
        k = numpyro.sample("k", dist.Poisson(rate * t), obs=k)
        numpyro.sample("y", dist.Normal(b * jnp.sqrt(k), 0.5), obs=y)

    k, y, counts = np.array([2, 5, 4, 1]), np.array([1.3, 2.5, 1.7, 0.8]), np.arange(600)
    got = jb.fit(model, {"t": [1, 2, 3, 1.5], "k": k, "y": y}).predict({"t": [5.0]})["y[0]"]
    variance, weights = 1 / (4 * k.sum() + 1 / 9), stats.nbinom.pmf(counts, 14, 8.5 / 13.5)
    parts = stats.norm(4 * variance * (k**0.5 @ y) * counts**0.5, (0.25 + counts * variance) ** 0.5)
    at = got.ppf(0.975)
    off = (weights @ parts.cdf(at) - 0.975) / (weights @ parts.pdf(at))
    assert abs(off) <= 3 * 10 * got.error * got.std()
