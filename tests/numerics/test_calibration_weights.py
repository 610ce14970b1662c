"""Calibrated subsamples, against the large sample that they stand for."""

import numpy as np
import pytest
from scipy.special import ndtr

from jaxbayes._numerics.calibration import Subsampler


def large_sample(d, replicates):
    rng = np.random.default_rng(d)
    points = rng.normal(size=(d, replicates, 20_000)).cumsum(axis=0) * 1e-3 + 40
    weights = rng.exponential(size=points.shape[1:])
    return points, weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("d", "replicates"), [(1, 1), (3, 4), (9, 4)])
def test_each_subsample_has_the_means_and_covariances_of_its_source(d, replicates):
    points, weights = large_sample(d, replicates)
    few, shares = Subsampler(points, weights)(4, 256)
    for k in range(4):
        x, y, w = (
            1e3 * (few[:, k] - 40),
            1e3 * (points[:, k % replicates] - 40),
            weights[k % replicates],
        )
        np.testing.assert_allclose(x @ shares[k], y @ w, atol=1e-7)
        np.testing.assert_allclose((x * shares[k]) @ x.T, (y * w) @ y.T, atol=1e-7)


def test_a_smooth_mean_is_far_closer_than_by_plain_draws_and_its_spread_is_its_error():
    def tail(x):
        return ndtr(-2 + 150 * (x[-1] - 40))

    points, weights = large_sample(4, 1)
    few, shares = Subsampler(points, weights)(64, 256)
    misses = np.vecdot(tail(few), shares) - np.vecdot(tail(points), weights)
    assert misses.std() < tail(points).std() / 16 / 5
    assert abs(misses.mean()) < 4 * misses.std() / 8


def test_a_flag_and_a_constant_do_not_make_it_singular():
    points, weights = large_sample(3, 1)
    points[0], points[1] = points[0] > 40.001, 7.0
    few, shares = Subsampler(points, weights)(2, 256)
    np.testing.assert_allclose(np.vecdot(few[0], shares), (points[0] * weights).sum(), atol=1e-6)
