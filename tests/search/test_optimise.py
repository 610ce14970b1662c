"""The optimisers, against maxima that are known in closed form or found by SciPy."""

import numpy as np
import pytest
from formulas import Formula, constrained, gaussian, linear_axes
from scipy import optimize, special

from jaxbayes._search.cross_entropy import cross_entropy
from jaxbayes._search.modes import Modes, distinct, significant
from jaxbayes._search.newton import newton
from jaxbayes._search.optimise import PRECISE, highest, maximise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
MEAN, COV = np.array([3.0, -1.0]), np.array([[4.0, 1.9], [1.9, 1.0]])


def starts(*points, scale=1.0):
    points = np.array(points, float)
    p, d = points.shape
    return Modes.starts(np.zeros(p, int), points, np.tile(scale * np.eye(d), (p, 1, 1)))


def covariance(modes):
    return modes.cov_sqrt[0] @ modes.cov_sqrt[0].T


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_newton_gives_a_gaussians_mean_and_covariance_from_any_scale(unit):
    mode = newton(gaussian(unit * MEAN, unit**2 * COV), starts([0, 0]))
    assert mode.smooth.all()
    assert mode.point[0] / unit == pytest.approx(MEAN, abs=1e-6)
    assert covariance(mode) / unit**2 == pytest.approx(COV, rel=1e-6)


def test_newton_converges_quadratically():
    density = Formula(lambda x: 100 * x - 100 * np.exp(x))
    errors = [
        newton(density, starts([0.03], scale=0.1), n, tol=PRECISE).point[0, 0] for n in (1, 2)
    ]
    assert errors == pytest.approx([0.03**2 / 2, 0.03**4 / 8], rel=0.05)


def test_a_tight_tolerance_matches_scipy_on_a_logistic_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 40)) + 0.3

    def log_likelihood(*w):
        return special.log_expit(np.stack(w, axis=-1) @ x).sum(axis=-1)

    exact = optimize.root(lambda w: x @ special.expit(-w @ x), np.zeros(3), tol=1e-14).x
    mode = newton(Formula(log_likelihood, linear_axes(3)), starts([0, 0, 0]), tol=PRECISE)
    assert mode.smooth.all()
    assert mode.point[0] == pytest.approx(exact, abs=1e-9)


def test_a_tight_tolerance_does_not_take_a_kink_for_smooth():
    density = Formula(lambda x: -x * x / 2 - 1e-3 * abs(x))
    assert newton(density, starts([1])).smooth.all()
    assert not newton(density, starts([1]), tol=PRECISE).smooth.any()


def test_each_problem_of_a_batch_has_its_own_mode():
    density = Formula(lambda x, problem: (problem + 2) * x - np.exp(x), count=30)
    modes = newton(density, Modes.starts(np.arange(30), np.zeros((30, 1)), np.ones((30, 1, 1))))
    assert modes.by_problem().point[:, 0] == pytest.approx(np.log(np.arange(2, 32)), abs=0.02)


def test_cross_entropy_finds_the_scale_of_a_gaussian():
    density = gaussian(MEAN, COV)
    mode = cross_entropy(density, starts([50, 50], scale=1e-3))
    assert mode.log_density[0] > -0.05
    ratios = np.linalg.eigvals(covariance(mode) @ np.linalg.inv(COV))
    assert ratios.min() > 0.1
    assert ratios.max() < 10


def test_the_size_of_a_violation_leads_into_a_thin_support():
    density = Formula(lambda a, b: constrained(0 * a, 1e-6 - np.hypot(a - 700, b)), linear_axes(2))
    mode = maximise(density, starts([0, 0]))
    assert mode.log_density.tolist() == [0]
    assert not mode.smooth.any()


@pytest.mark.parametrize("d", [1, 2, 5])
def test_the_highest_point_on_a_slanted_edge(d):
    normal = np.arange(1.0, d + 1) / np.linalg.norm(np.arange(1.0, d + 1))

    def function(*x):
        x = np.stack(x, axis=-1)
        return constrained(-(x * x).sum(axis=-1) / 2, x @ normal - 1)

    point, top = highest(Formula(function, linear_axes(d)), np.zeros((1, d)), np.eye(d))
    assert point == pytest.approx(normal, abs=3e-7)
    assert top == pytest.approx(-0.5, abs=1e-13)


def test_the_highest_point_of_a_laplace_likelihood_is_the_median():
    y = np.random.default_rng(0).normal(size=11)
    density = Formula(lambda x: -np.abs(x[..., None] - y).sum(axis=-1))
    assert highest(density, np.ones((1, 1)), np.eye(1))[0] == pytest.approx(np.median(y), abs=1e-12)


def test_an_integer_moves_with_the_coordinate_that_it_is_tied_to():
    density = Formula(
        lambda y, n: -((n - 4000.3) ** 2) / 5e4 - 1e4 * (y - n / 3) ** 2, ("linear", "integer")
    )
    point, _ = highest(density, np.zeros((1, 2)), np.eye(2))
    assert point == pytest.approx([4000 / 3, 4000], abs=1e-9)


def three_modes(points, sds, logs):
    cov_sqrt = np.reshape(sds, (3, 1, 1))
    return Modes(np.zeros(3, int), np.c_[points], cov_sqrt, np.array(logs), np.ones(3, bool))


def test_a_repeated_mode_is_dropped_and_a_narrow_neighbour_is_not():
    modes = distinct(three_modes([0.5, 0.0, 0.1], [1e-3, 1, 1], [-2.0, 0, -1]), 10)
    assert modes.point[:, 0].tolist() == [0, 0.5]


def test_a_light_mode_is_kept_if_it_moves_the_variance():
    modes = significant(three_modes([0.0, 10, 1e9], [1.0, 1, 1], [0.0, -40, -40]), 24)
    assert modes.point[:, 0].tolist() == [0, 1e9]


@pytest.mark.parametrize(("depth", "kept"), [(1e3, [0.0, 4e4]), (1e12, [0.0])])
def test_an_edge_is_a_mode_unless_it_lies_so_low_that_rounding_hides_its_slopes(depth, kept):
    def log_density(x):
        return np.select([x < 20, x <= 4e4], [-x * x / 2, x - 4e4 - depth], -np.inf)

    starts = Modes.starts(np.zeros(2, int), np.array([[1.0], [39999.0]]), np.ones((2, 1, 1)))
    found = maximise(Formula(log_density), starts)
    assert np.sort(found.point[:, 0]) == pytest.approx(kept, abs=0.1)
