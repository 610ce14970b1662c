"""The evidence from a posterior's draws, by bridge sampling.

With p the unnormalised density, q a Gaussian fitted to it, and r times as many draws from q as from
p, the log evidence is c - log r for the c at which

    sum over the draws of q of sigmoid(l - c) = sum over the draws of p of sigmoid(c - l),

where l = log p - log q. First p is averaged with its mirror image about the centre of q, which
keeps its integral and removes its skew. Each half of the chains uses a q that the other fitted.

Meng and Wong (1996), "Simulating ratios of normalizing constants via a simple identity". Meng and
Schilling (2002), "Warp bridge sampling". The error is that of Frühwirth-Schnatter (2004),
"Estimating marginal likelihoods for mixture and Markov switching models".
"""

import numpy as np
from scipy.special import expit

from jaxbayes._mcmc.sampler import Path, Sampler
from jaxbayes._mcmc.whitening import Whitening
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.monte_carlo import mean_of
from jaxbayes._numerics.roots import bisect

WORST_ERROR = 0.5
"""In nats. Past this so few draws lie where p and q overlap that the error itself is a guess."""
EFFORT, MOST_RATIO = 0.05, 16
"""The draws of q, as a share of the chains' evaluations, and the most for each draw of p."""
REACH = 20.0
"""Nats beyond the range of l over the draws of p, past which no overlap is left."""


def log_evidence(sampler: Sampler, path: Path) -> Estimate:
    """With its error, which is four standard errors, or inf if it cannot be relied on."""
    middle = path.z.shape[1] // 2
    halves = [Path(*(x[:, part] for x in path)) for part in (slice(middle), slice(middle, None))]
    ratio = int(np.clip(EFFORT * sampler.evaluations / path.diverged.size, 1, MOST_RATIO))
    both = []
    for fitted, kept in halves, halves[::-1]:
        both.append(_bridge(sampler, fitted, kept, ratio))
        if not both[-1].error <= 2 * WORST_ERROR:
            return Estimate(np.nan, np.inf)
    # The two estimates share their draws, so their errors are taken to add up.
    value, error = np.mean(both, axis=0)
    return Estimate(value, error if error <= WORST_ERROR else np.inf)


def _bridge(sampler: Sampler, fitted: Path, kept: Path, ratio: int) -> Estimate:
    centre, root = _gaussian(sampler, fitted)
    log_height = -root.log_volume - sampler.size * np.log(2 * np.pi) / 2

    def log_ratio(y: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        symmetric = np.logaddexp(log_density, sampler.log_density(centre - root(y))) - np.log(2)
        return symmetric - log_height + (y * y).sum(axis=-1) / 2

    y = root.inverse(kept.z[:, :, 0] - centre)
    of_p = log_ratio(y, kept.log_density[:, :, 0])

    def fresh() -> np.ndarray:
        x = sampler.rng.standard_normal(y.shape)
        return log_ratio(x, sampler.log_density(centre + root(x)))

    first = _solved(of_p, of_q := fresh())
    if ratio == 1 or first.error > 2 * WORST_ERROR * np.sqrt(ratio):  # more draws could not help
        return first
    return _solved(of_p, np.hstack([of_q, *(fresh() for _ in range(ratio - 1))]))


def _solved(of_p: np.ndarray, of_q: np.ndarray) -> Estimate:
    """The log evidence, from l at the draws of each."""
    ratio = of_q.size / of_p.size
    is_below = np.vectorize(lambda c: expit(of_q - c).sum() > expit(c - of_p).sum())
    c = bisect(is_below, np.array([of_p.min() - REACH]), np.array([of_p.max() + REACH]))[0]
    # The skews of the two means cancel in their ratio.
    means = (mean_of(expit(x)[None], skewed=False) for x in (of_q - c, c - of_p))
    return Estimate(c - np.log(ratio), np.hypot(*(error[0] / mean[0] for mean, error in means)))


def _gaussian(sampler: Sampler, path: Path) -> tuple[np.ndarray, Whitening]:
    """A centre and a root of a covariance. Gradients, whose mean is zero, steady both."""
    z, gradient = (x.reshape(1, -1, sampler.size) for x in (path.z, path.gradient))
    if sampler.proposal is not None:  # gradients know nothing of other modes or of edges
        return z[0].mean(axis=0), Whitening.of_draws(z[0], sampler.integer)
    root = Whitening.of_gradients(z, gradient, sampler.integer)
    centre = z[0].mean(axis=0) + root(root.transposed()(gradient[0].mean(axis=0)))
    # They understate the spread of whatever is not Gaussian, so the draws give the scales.
    return centre, Whitening(root.root * root.inverse(z[0] - centre).std(axis=0))
