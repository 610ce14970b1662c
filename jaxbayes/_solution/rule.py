"""What a rule does: it integrates. `Solution` makes every answer out of these few integrals."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxbayes._core.density import Density, Family, Function
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.monte_carlo import Diagnostics
from jaxbayes._numerics.qmc import CONFIDENCE
from jaxbayes._numerics.samples import WeightedSample
from jaxbayes._search.modes import Modes
from jaxbayes._solution.quantity import Quantity
from jaxbayes._solution.spikes import Spikes, Subspace
from jaxbayes._univariate.base import CDF

ROUGH_DRAWS, ROUGH_ERROR = 2**16, 1e-3
"""The points behind a rough quantile, and about its `CDF.error`."""


class Integral(NamedTuple):
    """What a fit finds: the log evidence, and the moments of each row of ``Density.values``."""

    log_evidence: float
    mean: np.ndarray
    sd: np.ndarray
    error: float
    """The worst error of the log evidence in nats, and of each mean and sd in sds."""


class Draws(NamedTuple):
    """A fixed random sample, of which every answer is a mean with an error of its own."""

    points: np.ndarray
    """Of equal weight, (d, chains, steps)."""
    errors: np.ndarray
    """Of each parameter's mean and sd, in sds."""
    diagnostics: Diagnostics | None = None
    """Those of Markov chains. There are none for chains that are independent replicates."""
    no_evidence: str = ""
    """Why the log evidence is nan, if it is."""


class Replicates(NamedTuple):
    """Samples that are independent and equally good, whose spread is the error of their mean."""

    points: np.ndarray
    """(d, replicates, n)."""
    weights: np.ndarray
    """(replicates, n), which add up to 1."""
    complete: bool
    """Whether they are enough to have met a thin tail, so that their spread can be relied on."""

    def interleaved(self) -> np.ndarray:
        """The points (d, 1, all) of each sample in turn. Longer samples then have the same runs of
        points, whose costly values may have been kept."""
        return self.points.mT.reshape(len(self.points), 1, -1)

    def mean(self, values: np.ndarray) -> Estimate:
        """The means of k quantities, from their values (k, all) at the `interleaved` points."""
        weights = np.ascontiguousarray(self.weights.T)
        sums = np.einsum("knr,nr->kr", values.reshape(-1, *weights.shape), weights)
        mean = sums.sum(axis=1)
        spread = (sums - mean[:, None] * self.weights.sum(axis=1)).std(axis=1, ddof=1)
        return Estimate(mean, CONFIDENCE * np.sqrt(len(self.weights)) * spread)


class Leverages(NamedTuple):
    """Outer nodes with Gaussian effects at their means, and three arrays (rows, nodes) there."""

    points: np.ndarray
    log_weights: np.ndarray
    log_likelihood: np.ndarray
    leverage: np.ndarray
    pull: np.ndarray
    """The squared standardised residual, times the leverage."""


@dataclass(frozen=True, eq=False)
class Rule(ABC):
    """Nodes that integrate one density, and can be refined for a further integrand.

    No answer may depend on what was asked before.
    """

    density: Density
    integral: Integral
    aim: float
    """The error that each integral aims for."""

    refinable: ClassVar[bool] = True
    """Whether a question may get nodes of its own. If not, no answer is held to the aim."""
    unmissable: ClassVar[float] = 0.3
    """The mass above which an event is too wide to lie between the nodes."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def with_density(self, density: Density) -> "Rule":
        """The same rule, which evaluates an equal density by other means."""
        return replace(self, density=density)

    @property
    def goal(self) -> float:
        """No later integral is asked to be better than the fit itself came out."""
        return max(self.aim, self.integral.error)

    @property
    @abstractmethod
    def method(self) -> str:
        """What was done, as a phrase for people."""

    @abstractmethod
    def nodes(self) -> WeightedSample:
        """Points (d, n) and finite log weights (n,) whose logsumexp is 0."""

    @abstractmethod
    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points (d, n), not stuck on the nodes."""

    @abstractmethod
    def expect(self, function: Function) -> Estimate:
        """The means (k,) of k quantities, each to the aim relative to its mean absolute value.

        One whose tail diverges is inf or -inf, or nan if both of its tails do.
        """

    @abstractmethod
    def restrict(self, event: Function, function: Function) -> Estimate:
        """The mass where ``event`` is positive, then k means that count as zero elsewhere.

        All 1 + k keep their relative accuracy, however rare the event is.
        """

    @abstractmethod
    def cdf(self, quantity: Quantity) -> CDF:
        """The distribution function of a scalar, with its error."""

    # What follows has a general form in `Solution`. A rule gives its own where that is quicker.

    def mean_of_exp(self, log_function: Function) -> Estimate | None:
        """The mean of a positive scalar that is given by its log, however small it is."""
        return None

    @property
    def modes(self) -> Modes | None:
        """Places in the bulk with their shapes, through which to look for a function's poles."""
        return None

    def subspace(self, function: Function) -> Subspace | None:
        """The few axes on which a function can be examined, if there are such."""
        return Subspace(self.density, self.modes, function) if self.modes else None

    def exact_subspace(self, function: Function) -> Subspace | None:
        """Like `subspace`, with a density that holds however far out it is evaluated."""
        return Subspace(self.density, self.modes, function) if self.modes else None

    def remote_spikes(self, function: Function) -> Spikes | None:
        """Modes of an integrand far beyond the nodes, unless `expect` itself looks for them."""
        return None

    def expect_spiked(self, function: Function, spikes: Spikes) -> Estimate | None:
        """`expect` for quantities with spikes, if the rule can put nodes on them."""
        return None

    @property
    def factorisation(self) -> Factorisation | None:
        """The density's shared parameters and effects, if the effects were integrated out."""
        return None

    @property
    def met_no_zeros(self) -> bool:
        """Whether the density is known to have been computed at every node, out into the tails."""
        return False

    @property
    def draws(self) -> Draws | None:
        """The nodes, if they are a fixed random sample."""
        return None

    def replicates(self) -> Iterator[Replicates]:
        """Ever larger samples from among the nodes of the fit."""
        return iter(())

    def table_nodes(self, more: bool = False) -> Replicates:
        """Nodes that give three digits of any smooth mean, in a model of few parameters.

        Where they are costly to make, a few come first, and ``more`` for what those leave in doubt.
        """
        points, log_weights = self.nodes()
        return Replicates(points[:, None], np.exp(log_weights)[None], True)

    def redrawn(self, points: np.ndarray) -> np.ndarray:
        """Nodes (d, n), with fresh draws of whatever was integrated out before they were placed."""
        return points

    def with_remote_modes(self, function: Function) -> list[int]:
        """Those of k integrands that are known to have modes that matter far beyond the nodes."""
        spikes = self.remote_spikes(function)
        return np.flatnonzero(spikes.mass).tolist() if spikes else []

    def finer(self) -> "Rule | None":
        """A slower rule for the means that this one gives an infinite error."""
        return None

    def probability(self, event: Quantity) -> Estimate | None:
        """The mass where a quantity is positive, if the nodes of the fit are good enough for it."""
        return None

    def quantiles(self, family: Family, count: int, q: np.ndarray) -> np.ndarray:
        """Quantiles (count, len(q)) of many scalars, with NaN for those that would miss the aim."""
        return np.full((count, len(q)), np.nan)

    @property
    def quantile_error(self) -> float:
        """The largest `CDF.error` at which `quantiles` gives any."""
        return self.goal

    def draw_for_means(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Points (d, n) that need only be nearly independent, if those are far cheaper."""
        return self.draw(n, rng)

    def rough_quantiles(self, function: Function, q: np.ndarray) -> np.ndarray:
        """The quantiles of one scalar, quickly, to about a thousandth of an sd."""
        return self.cdf(Quantity(function, self.density, lambda: self.nodes()[0])).ppf(q)

    def parameter_quantiles(self, q: np.ndarray) -> np.ndarray:
        """Like `quantiles`, for the rows of ``Density.values``."""
        return np.full((len(self.integral.mean), len(q)), np.nan)

    def covariance(self) -> np.ndarray | None:
        """The covariance matrix of the rows of ``Density.values``."""
        return None

    def leverages(self, rows: Function, count: int, *, coarse: bool) -> Leverages | None:
        """Those of so many rows' log likelihoods, if Gaussian effects were integrated out."""
        return None

    def outer_nodes(self) -> WeightedSample:
        """The nodes on the axes that were not integrated out beforehand."""
        return self.nodes()

    def interpolated_nodes(self, count: int) -> WeightedSample | None:
        """About this many nodes between those of the fit, if they take no further evaluations."""
        return None

    def other_nodes(self) -> WeightedSample | None:
        """Nodes unlike those of the fit, if they take no further evaluations."""
        return None

    def axis_nodes(self, axis: int, count: int) -> WeightedSample | None:
        """Coordinates (n,) and log volumes that follow the modes and edges of one axis's marginal,
        with ``count`` to each smooth piece."""
        return None

    def extended(self, density: Density, factorisation: Factorisation) -> "Rule":
        """The same rule for a density with further groups, which have no rows."""
        raise NotImplementedError
