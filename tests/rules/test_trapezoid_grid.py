"""The trapezoid rule after a sinh map: its rates of convergence, and its error estimate."""

import numpy as np
import pytest
from formulas import Formula, gaussian
from scipy import special, stats

from jaxbayes._numerics.trapezoid import stretch, stretch_slope, unstretch
from jaxbayes._rules.trapezoid import settings, slices
from jaxbayes._rules.trapezoid.grid import (
    GridShape,
    aliasing_by_axis,
    aliasing_error,
    evaluated,
    first_shape,
    grid_sums,
    refine,
    unevaluated_grid,
)
from jaxbayes._rules.trapezoid.sampling import sample_grid

pytestmark = pytest.mark.usefixtures("quiet_floats")
LOG_GAMMA = Formula(lambda x: 2 * x - np.exp(x))
"""The logarithm of a Gamma(2) variable, whose mass is 1."""


def grid_of(shape, centre=0.0):
    d = len(shape.first)
    return unevaluated_grid(np.zeros(1, int), np.full((1, d), centre), np.eye(d)[None], shape)


def sums_of(density, step, extent=12.0, centre=0.0):
    ends = np.full(len(density.axes), extent)
    grid = evaluated(density, grid_of(GridShape.covering(step, -ends, ends), centre))
    return grid_sums(grid, grid.points(), second=True)


def converged(density, aim, **options):
    start = grid_of(first_shape(len(density.axes), aim))
    return list(refine(density, start, lambda points, rows: points, aim, **options))


def test_the_map_has_its_slope_and_its_inverse():
    t = np.linspace(-20, 20, 9)
    assert stretch_slope(t) == pytest.approx(stretch(t + 1e-20j).imag / 1e-20)
    assert unstretch(stretch(t)) == pytest.approx(t)


def test_halving_the_step_squares_the_error_of_an_analytic_density():
    """The poles of sech at a distance of π/2 give an error of about exp(-π² / step)."""
    density = Formula(lambda x: -np.log(np.pi * np.cosh(x)))
    steps = np.array([1.6, 0.8, 0.4])
    errors = [abs(sums_of(density, step).log_evidence[0]) for step in steps]
    distance = 3 * np.arcsin(np.pi / 6)  # of the poles, after the map
    assert np.diff(np.log(errors)) / np.diff(1 / steps) == pytest.approx(
        -2 * np.pi * distance, rel=0.02
    )


def test_each_axis_has_its_own_step_and_half_a_step_turns_the_sign_of_its_error():
    density, ends = Formula(lambda x, y: -(x * x + y * y) / 2, ["linear"] * 2), np.full(2, 8.0)
    grids = [
        evaluated(density, grid_of(GridShape.covering([0.3, 1.4], -ends, ends, [0, shift])))
        for shift in (0, 0.5)
    ]
    plain, shifted = (np.exp(grid.logs).sum() / (2 * np.pi) - 1 for grid in grids)
    assert abs(plain) > 1e-6
    assert shifted == pytest.approx(-plain, rel=1e-2)
    fine, coarse = aliasing_by_axis(np.exp(grids[0].logs), grids[0].shape.counts)[0]
    assert fine < 1e-6 * coarse
    draws = sample_grid(density, grids[1], 40_000, np.random.default_rng(0))
    assert draws.mean(axis=1) == pytest.approx([0, 0], abs=0.02)
    assert draws.std(axis=1) == pytest.approx([1, 1], abs=0.02)


def test_a_kink_leaves_an_error_of_second_order():
    density = Formula(lambda x: -np.abs(x) - np.log(2))
    errors = [sums_of(density, step).log_evidence[0] for step in (0.2, 0.1, 0.05)]
    assert np.log2(np.divide(errors[:-1], errors[1:])) == pytest.approx(2, abs=0.02)


def test_the_aliasing_is_at_least_half_the_change_from_twice_the_step():
    terms = np.exp(-(np.linspace(-12, 12, 25) ** 2) / 2)
    coarse = abs(2 * terms[::2].sum() - terms.sum())
    omega = settings.SECOND_FREQUENCY * np.pi
    lower = settings.SECOND_FREQUENCY_GAIN * abs(terms @ np.exp(1j * omega * np.arange(25)))
    assert aliasing_error(terms[None], (25,))[0] == pytest.approx(max(coarse, lower) / 2)
    alternating = np.resize([1.0, -1.0], 100)
    assert aliasing_error(alternating[None], (100,))[0] == pytest.approx(50)


@pytest.mark.parametrize("offset", [0, 0.1, 0.25, 0.45, 0.5, 3.5, 4.5])
def test_the_estimate_covers_a_kink_wherever_it_lies_between_the_nodes(offset):
    """Half way, the alternating sum alone would show none of the error."""
    sums = sums_of(Formula(lambda x: -np.abs(x) - np.log(2)), 0.1, centre=0.1 * offset)
    assert sums.error[0] > abs(sums.log_evidence[0])


@pytest.mark.parametrize(("slope", "aim"), [(1.0, 1e-3), (1e-3, 1e-6), (1e-4, 1e-6)])
def test_the_mean_of_a_function_with_a_kink_is_within_its_error(slope, aim):
    density, start = gaussian(np.zeros(1), np.eye(1)), grid_of(first_shape(1, aim))
    ratios = []
    for c in np.linspace(0, 2.5, 101):
        exact = 1 + slope * (2 * stats.norm.pdf(c) + c * special.erf(c / np.sqrt(2)))
        for *_, sums in refine(
            density, start, lambda at, _, c=c: 1 + slope * abs(at - c), aim, second=False
        ):
            ratios.append(abs(sums.mean[0, 0] - exact) / (sums.error[0] * sums.scale[0, 0]))
    assert 0.3 < max(ratios) < 1


def test_the_estimate_sees_a_slanted_kink():
    density = Formula(lambda x, y: -np.abs(x + y) - (x - y) ** 2 / 2, ("linear",) * 2)
    sums = sums_of(density, 0.2)
    assert 1e-3 < abs(sums.log_evidence[0] - np.log(2 * np.pi) / 2) < sums.error[0]


def test_the_estimate_covers_a_truncated_tail():
    sums = sums_of(LOG_GAMMA, 0.1, extent=4.0)
    assert 1e-5 < -sums.log_evidence[0] < sums.error[0]


@pytest.mark.parametrize("aim", [1e-3, 1e-6, 1e-9])
@pytest.mark.parametrize("d", [1, 2, 3])
def test_the_first_grid_is_enough_for_a_gaussian(d, aim):
    density = gaussian(np.zeros(d), np.eye(d))
    ((_, grid, sums),) = converged(density, aim)

    assert density.evaluations == np.prod(first_shape(d, aim).counts) == grid.logs.size
    assert sums.log_evidence == pytest.approx(d / 2 * np.log(2 * np.pi), abs=aim)
    assert sums.scale == pytest.approx(1, abs=aim)


def test_refinement_meets_the_aim_on_a_skewed_density():
    ((_, grid, sums),) = converged(LOG_GAMMA, 1e-9)
    sd = special.polygamma(1, 2) ** 0.5

    assert grid.logs.size < 200
    assert sums.log_evidence == pytest.approx(0, abs=1e-9)
    assert [sums.mean[0, 0], sums.scale[0, 0]] == pytest.approx([special.digamma(2), sd], abs=1e-9)


@pytest.mark.parametrize("function", [lambda x: -np.abs(x), lambda x: -np.log1p(x * x)])
def test_a_kink_or_a_moment_that_diverges_is_passed_over(function):
    assert converged(Formula(function), 1e-6) == []


def test_one_problem_of_a_batch_does_not_spoil_another():
    batch = Formula(lambda x, i: np.where(i == 0, -np.abs(x), 2 * x - np.exp(x)), count=2)
    start = unevaluated_grid(
        np.arange(2), np.zeros((2, 1)), np.ones((2, 1, 1)), first_shape(1, 1e-6)
    )
    assert [rows.tolist() for rows, *_ in refine(batch, start, lambda at, _: at, 1e-6)] == [[1]]


def test_the_empty_corners_of_a_costly_grid_are_skipped():
    full, pruned = (gaussian(np.zeros(3), np.eye(3)) for _ in range(2))
    pruned.cost = settings.WORTH_PRUNING
    ((*_, exact),), ((*_, sums),) = converged(full, 1e-6), converged(pruned, 1e-6)

    assert pruned.evaluations < 0.75 * full.evaluations
    assert sums.scale == pytest.approx(exact.scale, abs=1e-7)


def test_quantiles_of_a_combination_and_the_cdf_of_a_curved_function():
    density, q = gaussian(np.zeros(2), np.eye(2)), np.array([0.01, 0.3, 0.975])
    ((_, grid, _),) = converged(density, 1e-6)
    line = slices.quantiles(density, grid, lambda at, _: 3 * at[0] - 4 * at[1], q, 1e-6)
    assert line[0] == pytest.approx(5 * special.ndtri(q), abs=5e-5)

    levels, error_at = next(
        slices.grid_crossings(density, grid, lambda at: at[0] + np.sin(at[1]) / 2, 1e-6, 1e-6)
    )
    exact = stats.norm.expect(lambda y: special.ndtr(0.7 - np.sin(y) / 2))
    assert abs(levels.cdf(np.array([0.7]))[0] - exact) < max(error_at(0.7), 1e-6) < 1e-4


def test_draws_follow_the_density_between_the_nodes():
    ((_, grid, _),) = converged(LOG_GAMMA, 1e-6)
    draws = sample_grid(LOG_GAMMA, grid, 100_000, np.random.default_rng(0))[0]
    assert stats.kstest(draws, stats.loggamma(2).cdf).pvalue > 0.01
