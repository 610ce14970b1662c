"""The mean of one steep function, as a ratio of two evidences. With a tilt t of about |f|,

    E[f] = Z_t / Z  E_t[f / t],        where p_t = p t / Z_t.

Self-normalised sums need nodes both in the bulk and where f is large, and keep a variance however
well those are placed. Here Z is known from the fit, and f / t is all but constant, so only the
unevenness of the weights is left. That takes about a tenth of the nodes.

Rainforth, Goliński, Wood and Zaidi (2020), "Target-aware Bayesian inference: how to beat optimal
conventional estimators".
"""

from collections.abc import Sequence

import numpy as np

from jaxbayes._core.density import Function
from jaxbayes._core.views import Reweighted
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._rules.qmc import settings
from jaxbayes._rules.qmc.adapt import adapt
from jaxbayes._rules.qmc.importance import ImportanceSample
from jaxbayes._rules.qmc.sums import DRAWS, Integrand
from jaxbayes._rules.qmc.triangular_map import TriangularMap
from jaxbayes._solution.rule import Integral
from jaxbayes._tails.divergence import HUGE
from jaxbayes.errors import JaxBayesError


def tilted_mean(
    sample: ImportanceSample,
    fit: Integral,
    function: Function,
    remote: Sequence[TriangularMap],
    aims: tuple[float, float],
    budget: float,
) -> Estimate | None:
    """That of a scalar, to the second of the ``aims``, and within the ``budget`` to the first.

    The fit's ``sample`` and components on ``remote`` modes give the first proposal. None says that
    the tilted density could not be integrated, as where the mean diverges.
    """
    nodes = sample.listed(sample.first)
    size = np.median(np.abs(function(nodes.resampled(DRAWS)))) / 2
    if not 0 < size < np.inf:
        return None

    def values(points: np.ndarray) -> np.ndarray:
        return np.nan_to_num(function(points))

    def log_tilt(points: np.ndarray) -> np.ndarray:
        return np.log(np.hypot(values(points), size))

    def shares(points: np.ndarray) -> np.ndarray:
        return np.sin(np.arctan2(values(points), size))[None]

    first = sample.proposal.refitted(nodes.points, nodes.log_weights + log_tilt(nodes.points), 0)
    for component in remote:
        first = first.with_component(component, settings.JOINED_SHARE)
    tilted, integrand = Reweighted(sample.density, log_tilt), Integrand(shares, evidence=True)
    try:
        sums = adapt(tilted, first, integrand, aims[1], settings.QUESTION_BUDGET)[0]
    except JaxBayesError:
        return None
    sums.refine_adapted(aims[0], sums.count + budget / sums.nodes.cost)
    ratio = np.exp(sums.log_evidence - fit.log_evidence)
    error = np.hypot(max(sums.error, np.hypot(*sums.errors)), fit.error)
    # A tail that diverges would seem to have a mode where the function overflows.
    overflows = np.abs(values(sums.nodes.listed(sums.nodes.first).resampled(4 * DRAWS))) > HUGE
    if overflows.any() or not error < settings.WORST_TILTED:
        return None
    return Estimate(ratio * sums.mean[0], ratio * error)
