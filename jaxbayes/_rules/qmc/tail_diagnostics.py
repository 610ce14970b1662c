"""Whether a posterior is proper, and which of its moments exist, from probes beyond the nodes.

No importance sample reaches the end of a tail. So the density is also summed along lines that run
from the bulk to the end of the floats, and `jaxbayes._tails` judges those sums with the nodes.
"""

import numpy as np

from jaxbayes._numerics.linalg import marginal_sd, triangular
from jaxbayes._numerics.samples import WeightedSample, joined
from jaxbayes._rules.qmc.marginal_transforms import LEAST_INTEGER_SD
from jaxbayes._rules.qmc.sums import ImportanceSums
from jaxbayes._search.modes import Modes
from jaxbayes._tails import divergence, extrapolation, probes

BULK_NODES, DRAWS, PLACES = 2**14, 256, 8
"""The nodes that stand for the bulk, the draws that give its shape, and the places within it."""
BULK, UNCENTRED_BULK = 7.0, 21.0
"""In median absolute deviations: about five sds of a Gaussian. A value that is not centred may be
skewed as well, so its bulk is taken to be wider."""
HEAVY = 0.06
"""The share of a moment from beyond the bulk at which it may well not exist."""
SLOW_SHARE = 1e-3
"""The share of a moment at the end of the floats from which the rest of it is extrapolated. That is
the default aim, so a smaller share could not be seen."""


class TailDiagnostics:
    """The bulk of a posterior as a few equally weighted draws, and the probes around it."""

    def __init__(self, sums: ImportanceSums) -> None:
        self.density, self.log_evidence = sums.nodes.density, sums.log_evidence
        self.bulk = sums.nodes.listed(sums.nodes.at_most(sums.sizes, BULK_NODES))
        self.draws = self.bulk.resampled(DRAWS)
        self._along_axes = probes.along_axes(self.density, self.draws)
        self._along_ridges: WeightedSample | None = None
        self.follow_ridges = False
        """Set when mass keeps escaping the nodes, as down a funnel that no straight line
        follows."""

    def with_bulk_of(self, sums: ImportanceSums) -> "TailDiagnostics":
        """From better nodes for the same bulk, which would lead along the same ridges."""
        new = TailDiagnostics(sums)
        new._along_ridges = self._along_ridges
        return new

    def probes(self, sums: ImportanceSums) -> list[WeightedSample]:
        """The straight probes, and the costlier ones too if any quantity's tail looks heavy."""
        second, z = sums.standard.second, np.abs(sums.standard.z(self.bulk.points))
        terms = z ** (1 + second) * np.exp(self.bulk.log_weights)
        beyond = (terms * (z > (BULK if second else UNCENTRED_BULK))).sum(axis=1)
        if self.follow_ridges or (beyond > HEAVY * terms.sum(axis=1)).any():
            if self._along_ridges is None:
                self._along_ridges = probes.along_ridges(
                    self.density, self.draws, self.log_evidence
                )
            return [self._along_axes, self._along_ridges]
        return [self._along_axes]

    def divergence(self, sums: ImportanceSums) -> tuple[np.ndarray, WeightedSample]:
        """What the tails add to the moments (2, k), and the bulk with the most detailed probes.

        Raises if the posterior is improper.
        """
        axes, divergent = self.density.axes, np.zeros(sums.divergent.shape)
        for probe in self.probes(sums):  # one at a time, as each may end before the other
            sample = joined(self.bulk, probe).normalised()
            divergent += divergence.classify(axes, sample, sums.standard.z(sample.points))
        return divergent, sample

    def mark_divergent(self, sums: ImportanceSums) -> None:
        """Tell the sums which moments diverge, or outlast the floats and are to be extrapolated."""
        divergent, sample = self.divergence(sums)
        z = sums.standard.z(sample.points)
        slow = extrapolation.slow(self.density.axes, sample, z, divergent, SLOW_SHARE)
        infinite = np.inf * np.sign(
            np.take_along_axis(z, np.abs(z).argmax(axis=1)[:, None], 1)[:, 0]
        )
        divergent = np.where(slow & (divergent == 0), [infinite, np.abs(infinite)], divergent)
        sums.divergent = sums.divergent + divergent
        sums.estimate()

    def modes(self) -> Modes:
        """A few places in the bulk, each with the shape of all of it."""
        point = self.draws[:, DRAWS // PLACES // 2 :: DRAWS // PLACES].T
        low, centre, high = np.quantile(self.draws, [0.02, 0.5, 0.98], axis=1, keepdims=True)
        cov_sqrt = triangular(self.draws.clip(low, high) - centre) / np.sqrt(DRAWS)
        cov_sqrt += np.diag(1e-9 * marginal_sd(cov_sqrt) + LEAST_INTEGER_SD * (high == low)[:, 0])
        logs, problem = self.density.log_density(point.T), np.zeros(PLACES, int)
        return Modes(
            problem, point, np.tile(cov_sqrt, (PLACES, 1, 1)), logs, np.zeros(PLACES, bool)
        )
