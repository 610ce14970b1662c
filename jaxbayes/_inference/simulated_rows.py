"""The means, sds and quantiles of a whole site, from independent batches of joint draws."""

from collections.abc import Callable

import numpy as np

from jaxbayes._inference.replicated_rows import averaged
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.threads import in_threads

BATCHES, BATCH = 32, 2**15
"""Together they give a mean with a standard error of a thousandth of an sd."""


def simulated_rows(
    draw: Callable[[int, np.random.Generator], np.ndarray], q: np.ndarray
) -> Estimate:
    """An `averaged` table, from ``draw(n, rng)``, which is (n, k)."""

    def statistics(rng: np.random.Generator) -> list[np.ndarray]:
        x = np.sort(draw(BATCH, rng).T.astype(float, order="C"), axis=1)
        at = np.rint(q * BATCH - 0.5).astype(int)
        squares = (x - (mean := x.mean(axis=1))[:, None]) ** 2
        variance = squares.mean(axis=1)
        fourth = np.einsum("kn,kn->k", squares, squares)  # BLAS would wait for its threads
        return [mean, variance, *x[:, at].T, fourth / BATCH / variance**2]

    return averaged(np.array(list(in_threads(statistics, np.random.default_rng(0).spawn(BATCHES)))))
