"""Stated errors against true ones, for every kind of question under every rule.

Each case is jointly Gaussian, so that every answer has a closed form, or else conjugate. An answer
fails if it is more than three times further off than it says, even where that is within the aim.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import ordinary_rules
from numpyro import factor, sample
from scipy import stats

import jaxbayes as jb
from benchmarks.exact import QUANTILE_ALLOWANCE, Summary, normal_mixture
from benchmarks.honesty import is_calibrated
from jaxbayes._inference import summary
from jaxbayes._latent.rule import LatentRule
from jaxbayes._rules.adaptive.rule import AdaptiveRule
from jaxbayes._rules.midpoint.rule import MidpointRule
from jaxbayes._rules.qmc.rule import ImportanceRule
from jaxbayes._rules.trapezoid.rule import TrapezoidRule

RARE_ERROR = {
    TrapezoidRule: 1e-5,
    AdaptiveRule: 1e-5,
    MidpointRule: 1e-5,
    ImportanceRule: 1e-2,
    LatentRule: 1e-2,
}
"""The relative error of a rare event that the manual promises under each rule."""


def rule_of(post):
    return type(post.fitted_model.solution.rule)


def regression(x, y=None):
    w = sample("w", dist.Normal(0, 2).expand([x.shape[1]]).to_event(1))
    sample("y", dist.Normal(x @ w, 1), obs=y)


def two_populations(x, y=None):
    parts = dist.Normal(np.array([[-4.0, 1.0], [4.0, -1.0]]), 0.3).to_event(1)
    w = sample("w", dist.MixtureSameFamily(dist.Categorical(np.array([0.4, 0.6])), parts))
    sample("y", dist.Normal(x @ w, 1), obs=y)


def hierarchy(group, groups, y=None):
    w = sample("w", dist.Normal(sample("level", dist.Normal(0, 2)), 1.5).expand([groups]))
    sample("y", dist.Normal(w[group], 1), obs=y)


@dataclass(frozen=True)
class Case:
    """A posterior of w that is a mixture of Gaussians, from a prior that is one."""

    rule: type
    fit: Callable[[], Any]
    x: np.ndarray
    y: np.ndarray
    prior: list[tuple[float, np.ndarray, np.ndarray]]
    ahead: dict[str, Any]
    """The input of one new row, whose design is the first row of x."""

    @cached_property
    def post(self):
        return self.fit()

    @cached_property
    def exact(self):
        """The evidence, and the weight, mean and covariance of each component."""
        parts = []
        for weight, mean, cov in self.prior:
            total = self.x @ cov @ self.x.T + np.eye(len(self.y))
            gain = np.linalg.solve(total, self.x @ cov).T
            weight *= stats.multivariate_normal(self.x @ mean, total).pdf(self.y)
            parts.append(
                (weight, mean + gain @ (self.y - self.x @ mean), cov - gain @ self.x @ cov)
            )
        evidence = sum(weight for weight, _, _ in parts)
        return evidence, [(weight / evidence, *rest) for weight, *rest in parts]

    def along(self, *direction, noise=0.0):
        """The weights, means and sds of a combination of the first elements of w."""
        c = np.pad(direction, (0, self.x.shape[1] - len(direction)))
        return np.transpose([(p, c @ m, np.sqrt(c @ v @ c + noise)) for p, m, v in self.exact[1]])


def _regression(rule, size, **options):
    rng = np.random.default_rng(size)
    x = rng.normal(size=(8, size)) + 0.5
    y = x.sum(axis=1) / 2 + rng.normal(size=8)
    prior = [(1.0, np.zeros(size), 4 * np.eye(size))]
    fit = partial(jb.fit, regression, {"x": x, "y": y}, **options)
    return Case(
        rule, fit if rule is LatentRule else ordinary_rules()(fit), x, y, prior, {"x": x[:1]}
    )


def _two_populations():
    x, y = np.array([[0.1, 0.5], [0.05, -0.4]]), np.array([0.3, -0.2])
    prior = [(p, np.array(m), 0.09 * np.eye(2)) for p, m in [(0.4, [-4.0, 1]), (0.6, [4.0, -1])]]
    return Case(
        AdaptiveRule, lambda: jb.fit(two_populations, {"x": x, "y": y}), x, y, prior, {"x": x[:1]}
    )


def _hierarchy(groups):
    y = 2 * np.random.default_rng(groups).normal(size=groups)
    data = {"group": np.arange(groups), "groups": groups, "y": y}
    prior = [(1.0, np.zeros(groups), 4 + 2.25 * np.eye(groups))]
    return Case(
        LatentRule, lambda: jb.fit(hierarchy, data), np.eye(groups), y, prior, {"group": [0]}
    )


MAKERS = {
    "lattice": lambda: _regression(TrapezoidRule, 2),
    "tree": _two_populations,
    "sobol": lambda: _regression(ImportanceRule, 5),
    "gaussian": lambda: _regression(LatentRule, 6),
    "wide gaussian": lambda: _regression(LatentRule, 30),
    "grouped": lambda: _hierarchy(4),
    "many groups": lambda: _hierarchy(40),
    "explicit": lambda: _regression(MidpointRule, 2, grid={"w": (-4, 5, 90)}),
}


@cache
def _case(name):
    return MAKERS[name]()


@pytest.fixture(params=MAKERS)
def case(request):
    found = _case(request.param)
    assert rule_of(found.post) is found.rule
    return found


def assert_calibrated(marginal, parts):
    got, true = Summary.of(marginal), normal_mixture(*parts)
    moments = max(abs(got.mean - true.mean), abs(got.sd - true.sd)) / true.sd
    quantiles = np.abs(np.subtract(got.quantiles, true.quantiles)).max() / true.sd
    assert is_calibrated(moments, marginal.error)
    assert is_calibrated(quantiles / QUANTILE_ALLOWANCE, marginal.error)


def sf(parts, level):
    weights, means, sds = parts
    return weights @ stats.norm.sf(level, means, sds)


def test_the_evidence_and_the_moments(case):
    post = case.post
    assert is_calibrated(abs(post.log_evidence - np.log(case.exact[0])), post.error)
    for name, direction in ("w[0]", [1]), ("w[1]", [0, 1]):
        true = normal_mixture(*case.along(*direction))
        assert is_calibrated(abs(post[name].mean() - true.mean) / true.sd, post.error)
        assert is_calibrated(abs(post[name].std() / true.sd - 1), post.error)


def test_the_quantiles_of_a_parameter(case):
    assert_calibrated(case.post["w[1]"], case.along(0, 1))


def test_a_derived_quantity(case):
    assert_calibrated(case.post.derive(lambda w: w[0] - 2 * w[1]), case.along(1, -2))


def test_a_prediction(case):
    outcome = case.post.predict(case.ahead)["y[0]"]
    assert_calibrated(outcome, case.along(*case.x[0], noise=1.0))


def _aim(case):
    """What an answer without an error of its own is held to: the fit's aim, or its error."""
    return max(case.post.error, {ImportanceRule: 1e-3, LatentRule: 1e-4}.get(case.rule, 1e-6))


def test_an_event_as_a_probability_a_mean_and_a_distribution(case):
    post, parts = case.post, case.along(1, -1)
    level = parts[1, -1] + 0.3 * parts[2, -1]
    true = sf(parts, level)
    mass, error = post.fitted_model.solution.probability(
        lambda at: (
            post.fitted_model.target.sites.event(lambda w: w[0] - w[1] > level)
            .margin()(at)
            .reshape(at.shape[1:])
        )
    )
    indicator = post.derive(lambda w: w[0] - w[1] > level)
    step = post.expect(lambda w: jnp.where(w[0] - w[1] > level, 3.0, 1.0))

    assert is_calibrated(abs(mass - true), error)
    assert is_calibrated(abs(post.prob(lambda w: w[0] - w[1] > level) - true), _aim(case))
    assert is_calibrated(abs(indicator.pmf(1) - true), indicator.error)
    assert is_calibrated(abs(step / (1 + 2 * true) - 1), _aim(case))


@pytest.mark.parametrize(("direction", "sds"), [((1, 0), 3.5), ((1, -1), 9)])
def test_a_rare_event_keeps_its_digits(case, direction, sds):
    parts = case.along(*direction)
    level = parts[1, -1] + sds * parts[2, -1]
    found = case.post.prob(lambda w: direction[0] * w[0] + direction[1] * w[1] > level)
    assert found / sf(parts, level) == pytest.approx(1, abs=RARE_ERROR[case.rule])


def test_a_seldom_taken_branch_counts_in_a_mean(case):
    weights, means, sds = parts = case.along(1)
    far, near = means[-1] + 7 * sds[-1], means[-1] + 0.4 * sds[-1]
    z = (far - means) / sds
    loss = weights @ (sds * (stats.norm.pdf(z) - z * stats.norm.sf(z)))
    window = sf(parts, near) - sf(parts, near + 1e-6)

    excess = case.post.expect(lambda w: jnp.maximum(w[0] - far, 0))
    prize = case.post.derive(lambda w: jnp.where((w[0] > near) & (w[0] < near + 1e-6), w[0], 0))
    assert excess / loss == pytest.approx(1, abs=3 * RARE_ERROR[case.rule])
    assert prize.mean() / (near * window) == pytest.approx(1, abs=3 * RARE_ERROR[case.rule])


# Tails that outlast the floats.


def variance(y, shape, others):
    v = sample("v", dist.InverseGamma(shape, shape))
    sample("y", dist.Normal(0, jnp.sqrt(v)), obs=y)
    if others:
        sample("w", dist.MultivariateNormal(np.zeros(others), np.eye(others) + 0.3))


def variance_of_effects(y, shape, others):
    v = sample("v", dist.InverseGamma(shape, shape))
    sample("y", dist.Normal(sample("u", dist.Normal(0, jnp.sqrt(v)).expand([4])), 1e-5), obs=y)


@pytest.mark.parametrize("shape", [0.02, 0.002])
@pytest.mark.parametrize(
    ("model", "others", "rule"),
    [
        (variance, 0, AdaptiveRule),
        (variance, 3, ImportanceRule),
        (variance_of_effects, 0, LatentRule),
    ],
)
@ordinary_rules()
def test_an_sd_that_only_just_exists(model, others, rule, shape):
    y = np.array([0.5, -2.0, 1.0, 3.0])
    post = jb.fit(model, {"y": y, "shape": shape, "others": others})
    true = stats.invgamma(shape + 2, scale=shape + y @ y / 2)

    assert rule_of(post) is rule
    assert post.error < 2e-3
    assert is_calibrated(abs(post["v"].std() / true.std() - 1), post.error)


@pytest.mark.parametrize(
    ("prior", "true"),
    [
        (lambda: dist.Pareto(1.0, 1.002), stats.pareto(1.002)),
        (lambda: dist.Pareto(1.0, 1.0), stats.pareto(1.0)),
        (lambda: dist.StudentT(1.01, 3.0, 2.0), stats.t(1.01, 3, 2)),
        (lambda: dist.StudentT(2.0, 3.0, 2.0), stats.t(2, 3, 2)),
        (lambda: dist.StudentT(2.004, 3.0, 2.0), stats.t(2.004, 3, 2)),
    ],
)
def test_a_moment_on_either_side_of_existing(prior, true):
    post = jb.fit(lambda: sample("x", prior()))
    got, true = Summary.of(post["x"]), Summary.of(true)
    unit = max(true.width, abs(true.mean))

    assert np.isfinite([got.mean, got.sd]).tolist() == np.isfinite([true.mean, true.sd]).tolist()
    for a, b in (got.mean, true.mean), (got.sd, true.sd):
        assert not np.isfinite(b) or is_calibrated(abs(a - b) / unit, post.error)


def test_the_slow_tail_of_a_function():
    post = jb.fit(lambda: sample("x", dist.Pareto(1.0, 3.01)))
    assert post.expect(lambda x: x**3) == pytest.approx(301, rel=3e-6)


def test_a_huge_moment_of_a_group_is_finite():
    case = _case("grouped")
    (_,), (mean,), (sd,) = case.along(4)
    found, true = case.post.derive(lambda w: jnp.exp(4 * w[0])), stats.lognorm(sd, 0, np.exp(mean))

    assert is_calibrated(abs(found.std() / true.std() - 1), found.error)
    assert found.mean() == pytest.approx(true.mean(), rel=1e-2)


# What lies between the nodes.


@pytest.mark.parametrize(("half", "gain"), [(0.03, -0.5), (0.01, 0.3)])
def test_a_thin_slanted_band_is_not_stepped_over(half, gain):
    def model():
        a, b = sample("a", dist.Normal()), sample("b", dist.Normal())
        factor("band", jnp.log1p(gain * (abs(a - 0.7 * b - 0.3) < half)))

    post = jb.fit(model)
    mass = np.ptp(stats.norm(0, np.hypot(1, 0.7)).cdf([0.3 - half, 0.3 + half]))
    assert post.error < 1e-6
    assert is_calibrated(abs(post.log_evidence - np.log1p(gain * mass)), post.error)


@pytest.mark.parametrize("period", [10**6, 997])
def test_isolated_integers_in_a_long_range_are_summed(period):
    def model(period):
        k = sample("k", dist.DiscreteUniform(0, 99_999))
        factor("favoured", jnp.where(k % period == 321, 2.0, 0.0) - (k / 5e4) ** 2)

    post, k = jb.fit(model, {"period": period}), np.arange(10**5)
    terms = np.exp(np.where(k % period == 321, 2.0, 0.0) - (k / 5e4) ** 2)
    assert is_calibrated(abs(post.log_evidence - np.log(terms.mean())), post.error)
    assert post["k"].pmf(321) == pytest.approx(terms[321] / terms.sum(), rel=1e-5)


def test_rare_and_impossible_events_of_groups_that_share_nothing():
    def model(counts):
        sample("counts", dist.Poisson(sample("rate", dist.Gamma(2.0).expand([20]))), obs=counts)

    post = jb.fit(model, {"counts": np.arange(20)})
    assert rule_of(post) is LatentRule
    rare = stats.gamma(5, scale=0.5).sf(15)
    assert post.prob(lambda rate: rate[3] > 15) / rare == pytest.approx(1, abs=1e-2)
    assert post.prob(lambda rate: rate[3] < 0) == 0


# No answer waits for another, or depends on one.


def test_quantiles_are_given_and_printed_where_the_moments_are_refused(monkeypatch):
    """The sd of this pole only just exists, so that no affordable number of points finds it."""
    monkeypatch.setattr("jaxbayes._rules.qmc.rule.QUESTION_BUDGET", 1e8)
    case = _case("sobol")
    (_,), (mean,), (sd,) = case.along(1)
    steep = case.post.derive(lambda w: jnp.abs(w[0] - mean) ** -0.48)

    assert steep.median() == pytest.approx((sd * stats.norm.ppf(0.75)) ** -0.48, rel=1e-2)
    with pytest.raises(jb.AccuracyError, match="mean and sd"):
        steep.std()
    assert "sd unknown, 95% from" in repr(steep)
    with pytest.warns(UserWarning, match="has nan"):
        assert np.isnan(summary.rows([steep], np.array([0.5])).value).tolist() == [
            [True, True, False]
        ]


def test_an_event_of_too_many_groups_is_refused_if_it_has_no_digits():
    post = _case("many groups").post
    with pytest.raises(jb.AccuracyError, match="too rare"):
        post.prob(lambda w: w.max() > 11)


QUESTIONS = [
    lambda post: post["w[0]"].interval(0.8),
    lambda post: post["w[0]"].error,
    lambda post: post["w[0]"].cdf([-9.0, 0.1]),
    lambda post: post.prob(lambda w: w[0] > w[1]),
    lambda post: post.prob(lambda w: w[0] > 5.5),
    lambda post: post.expect(lambda w: jnp.cos(3 * w[0]) * w[1]),
    lambda post: post.derive(lambda w: w[0] + jnp.tanh(w[1])).median(),
    lambda post: post.sample(3, seed=0)["w"],
    lambda post: (post.error, post.evaluations),
]


@pytest.mark.parametrize("name", ["lattice", "tree", "sobol", "gaussian", "grouped", "explicit"])
def test_the_order_of_the_questions_changes_no_answer(name):
    first, second = _case(name).fit(), _case(name).fit()
    forward = [ask(first) for ask in QUESTIONS]
    backward = [ask(second) for ask in reversed(QUESTIONS)]
    for one, other in zip(forward, reversed(backward)):
        np.testing.assert_allclose(one, other, rtol=1e-12)


def test_the_error_of_a_cdf_that_is_integrated_value_by_value_stays_as_it_was():
    count = _case("lattice").post.derive(lambda w: jnp.floor(3 * w[0]))
    before = count.error
    count.cdf(np.arange(-2.0, 3))
    assert count.error == before
