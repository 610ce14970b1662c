"""The triangular map, the defensive mixture, the sums over its nodes, and when they stop."""

import numpy as np
import pytest
from formulas import Formula, gaussian, linear_axes
from scipy import stats

from jaxbayes._core.density import Axis
from jaxbayes._numerics.qmc import SCRAMBLES, shifts, sobol
from jaxbayes._numerics.samples import WeightedSample, effective
from jaxbayes._rules.qmc import stopping
from jaxbayes._rules.qmc.adapt import adapt
from jaxbayes._rules.qmc.explore import temper_from_prior, walk
from jaxbayes._rules.qmc.importance import ImportanceSample, log_ratios
from jaxbayes._rules.qmc.map_selection import selected
from jaxbayes._rules.qmc.marginal_transforms import DiscreteProposal, MarginalTransforms
from jaxbayes._rules.qmc.proposal import DEFENSIVE_SHARES, Proposal, Scored, Sources
from jaxbayes._rules.qmc.stopping import StoppingRule
from jaxbayes._rules.qmc.sums import ImportanceSums, Integrand
from jaxbayes._rules.qmc.triangular_map import TriangularMap
from jaxbayes._rules.qmc.warp import Warp, unwarped, warped
from jaxbayes._search.modes import Modes

pytestmark = pytest.mark.usefixtures("quiet_floats")


def on_points(density, *points, sd=1.0):
    p, d = np.shape(points)
    shapes = np.tile(sd * np.eye(d), (p, 1, 1))
    modes = Modes(np.zeros(p, int), np.array(points, float), shapes, np.zeros(p), np.ones(p, bool))
    return Proposal.on_modes(density, modes)


def banana_and_funnel(x, y, z):
    return (
        stats.norm.logpdf(x)
        + stats.norm.logpdf(y, x * x, 0.3)
        + stats.norm.logpdf(z, 0, np.exp(x / 2))
    )


@pytest.fixture(scope="module")
def curved():
    """A map that was fitted to draws from `banana_and_funnel`."""
    x, y, z = np.random.default_rng(0).normal(size=(3, 20_000))
    points = np.array([x, x * x + 0.3 * y, np.exp(x / 2) * z])
    axes = [Axis(name, "linear") for name in "xyz"]
    return TriangularMap.around(axes, np.zeros(3), np.eye(3), 7.0).refitted(points, np.ones(len(x)))


# One axis.


def test_a_marginal_has_the_density_of_its_quantiles():
    rng, u = np.random.default_rng(0), np.linspace(1e-4, 0.9999, 99)
    marginal = MarginalTransforms.fitted(rng.gamma(2, size=(1, 999)), rng.random(999))
    slope = (marginal.quantile(0, u + 1e-9)[0] - marginal.quantile(0, u - 1e-9)[0]) / 2e-9
    residuals, density = marginal.quantile(0, u)
    logs = marginal.log_density(residuals[None])
    assert np.log(density) == pytest.approx(logs, abs=1e-9)
    assert logs == pytest.approx(-np.log(slope), abs=1e-5)


def test_a_tabulated_student_is_scipys():
    u = np.linspace(0.02, 0.98, 25)
    quantiles = MarginalTransforms.student(1, 7.0).quantile(0, u)[0]
    assert stats.t(7).cdf(quantiles) == pytest.approx(u, abs=1e-3)


@pytest.mark.parametrize("high", [9, 5000])
def test_an_integer_is_proposed_as_often_as_its_probability_says(high):
    values, n = np.random.default_rng(0).poisson(4.0, 500).clip(0, high).astype(float), 10**6
    table = DiscreteProposal.around(Axis("k", "integer", 0, high), 3.0, 2.0)
    table = table.blended(values, np.ones(500))
    counts = np.bincount(table.quantile((np.arange(n) + 0.5) / n).astype(int), minlength=high + 1)
    probabilities = np.exp(table.log_density(np.arange(high + 1.0)))

    assert probabilities.min() > 0
    assert counts / n == pytest.approx(probabilities, abs=2 / n)


# One component.


def test_the_map_is_triangular_and_its_density_is_one_over_its_jacobian(curved):
    u, step = np.random.default_rng(1).uniform(0.01, 0.99, (3, 50)), 1e-8 * np.eye(3)[:, :, None]
    columns = [(curved.forward(u + h) - curved.forward(u - h)) / 2e-8 for h in step]
    jacobian = np.transpose(columns, (2, 1, 0))

    assert np.abs(np.triu(jacobian, 1)).max() < 1e-6
    points, logs = curved.sample(u)
    assert logs == pytest.approx(curved.log_density(points), abs=1e-9)
    assert logs == pytest.approx(-np.log(np.linalg.det(jacobian)), abs=1e-5)


def test_the_conditional_cdfs_of_the_density_invert_the_map(curved):
    """That is Rosenblatt's transformation, here by summing the density along the last axis."""
    u = np.array([[0.8], [0.3], [0.65]])
    point, t = curved.forward(u), np.linspace(-14, 14, 400_001)
    line = np.vstack([np.tile(point[:2], len(t)), point[2] + np.sinh(t)])
    terms = np.exp(curved.log_density(line)) * np.cosh(t)
    assert terms[t < 0].sum() / terms.sum() == pytest.approx(0.65, abs=1e-4)


def test_a_fitted_map_follows_a_banana_and_a_funnel(curved):
    points = curved.forward(sobol(shifts(0, 1, 3)[0], 0, 256).reshape(3, -1))
    weights = np.exp(banana_and_funnel(*points) - curved.log_density(points))
    assert effective(weights) > 0.9 * len(weights)


def on_axes(*kinds):
    axes = [Axis(f"x{i}", kind) for i, kind in enumerate(kinds)]
    return TriangularMap.around(axes, np.zeros(len(axes)), np.eye(len(axes)), 7.0)


@pytest.mark.parametrize("side", [1, -1])
def test_a_warp_is_the_inverse_of_a_softplus_at_any_size(side):
    warps, w = [Warp(0, 0.7, side)], np.sinh(np.linspace(-6.5, 6.5, 99))[None]
    x, log_slopes = unwarped(warps, w)
    assert x == pytest.approx(0.7 + side * np.log(np.logaddexp(0, side * w)), rel=1e-12)
    slopes = 2e-6 / (unwarped(warps, w + 1e-6)[0] - unwarped(warps, w - 1e-6)[0])
    assert log_slopes == pytest.approx(np.log(slopes), abs=1e-5)
    assert np.array(warped(warps, x)) == pytest.approx(np.array([w, log_slopes]), abs=1e-9)


def test_a_map_in_any_order_and_with_warps_has_the_density_of_its_points():
    rng = np.random.default_rng(2)
    points = np.log(np.abs(rng.multivariate_normal([1, 2, 1], 0.3 + 0.3 * np.eye(3), 5000).T))
    layout = (2, 0, 1), (Warp(0, -1.0, 1), Warp(2, 0.5, -1))
    fitted = on_axes("log", "log", "log").rearranged(*layout).refitted(points, np.ones(5000))

    u, step = rng.uniform(0.01, 0.99, (3, 50)), 1e-8 * np.eye(3)[:, :, None]
    jacobian = np.transpose([(fitted.forward(u + h) - fitted.forward(u - h)) / 2e-8 for h in step])
    points, logs = fitted.sample(u)
    assert logs == pytest.approx(fitted.log_density(points), abs=1e-8)
    assert logs == pytest.approx(-np.linalg.slogdet(jacobian)[1], abs=1e-5)


def test_a_scale_is_chosen_to_come_before_what_it_scales():
    *others, scale = np.random.default_rng(0).normal(size=(4, 6000))
    points = np.vstack([others * np.exp(scale / 2), scale])
    logs = stats.norm.logpdf([*others, scale]).sum(axis=0) - 1.5 * scale
    better = selected(on_axes(*["linear"] * 4), points, np.ones(6000), logs, 1e9)
    assert better.order[0] == 3
    assert selected(better, points, np.ones(6000), logs, 1e9) is None


def test_a_ridge_that_is_straight_in_its_own_units_is_warped():
    rng = np.random.default_rng(0)
    first = rng.uniform(0, 1, 6000)
    points = np.log([first, rng.normal(1.2 - first, 0.02)])
    logs = stats.norm.logpdf(np.exp(points).sum(axis=0), 1.2, 0.02) + points.sum(axis=0)
    better = selected(on_axes("log", "log"), points, np.ones(6000), logs, 1e9)
    assert better.warps
    ratios = logs - better.refitted(points, np.ones(6000)).log_density(points)
    assert np.std(ratios) < 0.4


# The mixture.


def test_a_tail_with_high_weights_gets_a_component_and_an_even_fit_gets_none():
    def log_target(x):
        bulk, tail = stats.norm.logpdf(x).sum(axis=0), stats.norm.logpdf(x, 5).sum(axis=0)
        return np.logaddexp(bulk, tail + np.log(0.02))

    bulk = np.random.default_rng(0).normal(size=(2, 5100))
    points = bulk + 5 * (np.arange(5100) < 100)
    proposal = on_points(Formula(None, linear_axes(2)), [0, 0])
    more = proposal.boosted(Scored(WeightedSample(points, np.zeros(5100)), log_target(points)))
    assert more.fitted[1].affine()[0] == pytest.approx([5, 5], abs=0.6)
    even = Scored(WeightedSample(bulk, np.zeros(5100)), stats.norm.logpdf(bulk).sum(axis=0))
    assert proposal.boosted(even) is proposal


def test_a_mixture_has_unit_mass_and_keeps_its_defensive_share():
    proposal, t = on_points(Formula(None), [-3.0], [8.0]), np.linspace(-20, 20, 400_001)
    mass = np.exp(proposal.log_density(np.sinh(t)[None])) @ np.cosh(t) * (t[1] - t[0])

    assert mass == pytest.approx(1, abs=1e-6)
    assert proposal.shares[-2:] == pytest.approx(DEFENSIVE_SHARES)


def test_truncated_components_leave_the_evidence_unbiased():
    centres = np.array([[-8.0, 0], [0, 8], [8, 0], [0, -8]])
    density = gaussian(np.zeros(2), 25 * np.eye(2))
    nodes = ImportanceSample(density, on_points(density, *centres, sd=2.0), 2**18, seed=0)
    sums = ImportanceSums(nodes, Integrand(density.values, evidence=True), nodes.first)
    assert abs(sums.log_evidence - np.log(50 * np.pi)) < sums.errors[-1] < 0.01


def test_em_gives_each_component_its_share():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2, 8000)) + np.where(rng.random(8000) < 0.8, -6, 6)
    first = on_points(Formula(None, linear_axes(2)), [-4, -4], [4, 4])
    proposal = first.refitted(points, np.zeros(8000), splits=0)

    assert proposal.shares[0] / proposal.shares[:2].sum() == pytest.approx(0.8, abs=0.02)
    assert proposal.fitted[1].centre == pytest.approx([6, 6], abs=0.1)


def test_a_ratio_that_rounding_may_have_raised_is_dropped():
    density = Formula(lambda x: np.where(x == 3, 1e17, -x * x / 2))
    points = np.append(np.linspace(-2, 2, 999), 3)[None]
    proposal = on_points(density, [0.0])
    sources = Sources(np.zeros(1000, int), proposal.fitted[0].log_density(points))
    ratios = log_ratios(density, proposal, points, sources)
    assert np.isfinite(ratios).tolist() == [True] * 999 + [False]


# The sums.


def gaussian_sums(count, seed):
    density = gaussian(np.full(4, 0.2), np.eye(4))
    nodes = ImportanceSample(density, on_points(density, np.zeros(4)), count, seed)
    return ImportanceSums(nodes, Integrand(density.values, second=True, evidence=True), nodes.first)


def test_the_error_falls_faster_than_monte_carlos():
    coarse, fine = gaussian_sums(2**12, 0), gaussian_sums(2**18, 0)
    assert np.log(coarse.error / fine.error) / np.log(fine.count / coarse.count) > 1 / stopping.RATE


def test_the_standard_errors_are_those_of_repeated_runs():
    scores = []
    for seed in range(40):
        sums = gaussian_sums(2**12, seed)
        off = [*(sums.mean - 0.2), sums.log_evidence - 2 * np.log(2 * np.pi), *(sums.scale - 1)]
        scores.append(4 * np.array(off) / sums.errors)
    assert np.std(scores) == pytest.approx(stats.t(SCRAMBLES - 1).std(), rel=0.2)


def test_adaptation_meets_the_aim_from_a_poor_start():
    density = Formula(banana_and_funnel, linear_axes(3))
    integrand = Integrand(density.values, second=True, evidence=True)
    sums, _ = adapt(density, on_points(density, [1.0, -1, 0]), integrand, 2e-3, 2e10)

    assert abs(sums.log_evidence) < sums.error <= 2e-3
    assert sums.scale == pytest.approx([1, 2.09**0.5, np.exp(0.25)], rel=2e-3)


def test_tempering_crosses_many_orders_of_magnitude():
    component, log_evidence = temper_from_prior(gaussian(np.full(4, 2.0), 1e-12 * np.eye(4)))
    assert component.centre == pytest.approx(2, abs=1e-6)
    assert log_evidence == pytest.approx(2 * np.log(2e-12 * np.pi), abs=0.3)


def test_a_walk_keeps_its_target():
    density, starts = (
        gaussian(np.zeros(2), np.eye(2)),
        np.random.default_rng(0).normal(size=(2, 2000)),
    )
    visited = walk(density, on_points(density, [0, 0]), starts, lambda at: np.ones(at.shape[1]), 0)

    assert (visited[:, -2000:] != starts).all(axis=0).mean() > 0.99
    assert stats.kstest(visited[0, -2000:], "norm").pvalue > 0.01


# The stopping rule.

SIZE, AIM = 2**15, 1e-3


def rule(budget=1e9, first=False, collapsed=False):
    return StoppingRule(AIM, SIZE, budget, first, collapsed)


def test_a_round_is_refined_only_if_the_aim_is_within_a_modest_multiple_of_it():
    assert rule().node_limit(SIZE, 6 * AIM) == 24 * SIZE
    assert rule().node_limit(SIZE, 7 * AIM) == 0
    assert rule(first=True).node_limit(SIZE, 2 * AIM) == 0


def test_a_collapsed_round_is_neither_refined_nor_the_last():
    collapsed = rule(budget=SIZE, collapsed=True)
    assert collapsed.node_limit(SIZE, 2 * AIM) == 0
    assert not collapsed.accepts(SIZE, 2 * AIM, 0)


def test_the_last_round_gets_all_the_budget_unless_that_is_useless():
    last = rule(budget=4 * SIZE)
    assert last.node_limit(SIZE, 0.09) == 4 * SIZE
    assert last.node_limit(SIZE, 0.11) == 0
    assert last.accepts(SIZE, 0.11, 0)


def test_an_answer_needs_enough_nodes_and_no_uncovered_mass():
    assert rule().accepts(SIZE, AIM, AIM)
    assert not rule().accepts(SIZE // 2, AIM, 0)
    assert not rule().accepts(SIZE, AIM, 2 * AIM)
