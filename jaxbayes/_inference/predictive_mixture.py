"""Posterior predictive distributions, as continuous mixtures of the outcome's conditional ones.

    F(y) = E[F(y | theta)],   mean = E[m(theta)],   variance = E[v(theta)] + Var[m(theta)],

where the means are over the posterior, and likewise for the density. So every answer is a mean of
the `Solution`, which refines its rule as far as that needs, and finds any tail that diverges. All
the elements of a site are worked on together.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from jaxbayes._core.limits import WORST_USABLE
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._inference.marginal import MOST_FAR_TAILS
from jaxbayes._inference.summary import warn_of_gap
from jaxbayes._model.elements import Elements
from jaxbayes._model.expression import Expression
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._univariate.atoms import just_below
from jaxbayes._univariate.base import CDF, CENTRAL, QUANTILE_ALLOWANCE, Distribution, Moments
from jaxbayes._univariate.inversion import (
    DIFFERENCE,
    Quantiles,
    Tail,
    invert_from,
    local_scales,
    with_ends,
)
from jaxbayes.errors import AccuracyError

SHORT_TABLE, LONG_TABLE = 32, 4096
"""The most values of a discrete outcome that are listed, if it has a CDF and if it has none."""
LISTED, UNLISTED = 0.99, 1e-9
"""A table is long enough once it holds the first mass, and its upper half less than the second."""
NARROW = 0.06
"""Noise below this share of the predictive spread, for each axis, makes a CDF too like a step."""
FLOOR, FAINT, ROUGH_TAIL = 0.1, 1e-4, 5e-3
"""A density or tail is found relative to FLOOR. In a call for a few values, one that is below
FAINT, or whose error is over ROUGH_TAIL of it, is found again, relative to itself."""
TAIL_FLOOR = 5.0
"""In a search for a quantile, the floor is this multiple of its tail's mass. That still leaves the
normal score within three times the aim."""
LOOSEST, JUMP_WIDTH = 1e-3, 1e-3
"""The tolerance of a rough quantile, and the share of a tolerance to which a jump is located."""
STEERED, LAST_STEP = 0.1, 0.03
"""A table's quantile is found to the first tolerance on a small sample, which also gives its slope.
A step along that slope may end the search from within the second, if the slope is sure enough."""
CONSTANT = 1e-3
"""An sd below this share of its first guess is rounding, and is no unit for an error."""
PLOT_LEVELS, PLOT_BULK = (1 + np.tanh(np.linspace(-6.5, 6.5, 61))) / 2, [12, -13]
"""The quantiles that a plot passes through, and two, at 4e-4, between which it has even steps."""
EVEN_POINTS, EVEN_INTEGERS = 141, 2001
CROWDED = 1e-3
"""A plot point is dropped if it is this much closer to one neighbour than to the other."""
LEAST_LOG = -700.0
"""Below this the exponential is subnormal, and slow."""
ROUGH_BLOCK = 64
"""The values that are summed over the coarse nodes at once, which keeps them in the cache."""


class Guess(NamedTuple):
    centre: np.ndarray
    spread: np.ndarray
    noise_share: np.ndarray
    """The spread of the outcome at a typical point, over that of the prediction."""


def _normal_density(q: np.ndarray) -> np.ndarray:
    """At the normal score of each level. It turns an error in a CDF into one in that score."""
    return np.exp(-(ndtri(q) ** 2) / 2) / np.sqrt(2 * np.pi)


class PredictiveMixtures:
    """The elements of one site. Methods take the flat indices of some of them, as ``members``.

    ``aspects`` are the conditional distribution's ``mean``, ``log_cdf`` and so on, which
    ``_model/predictions/conditionals.py`` lists.
    """

    def __init__(
        self, fitted: FittedModel, aspects: Mapping[str, Expression], discrete: bool
    ) -> None:
        self.fitted, self.solution = fitted, fitted.solution
        self.aspects, self.discrete = aspects, discrete

    def __getitem__(self, aspect: str) -> Elements:
        return self.aspects[aspect].elements

    def distribution(self, member: int) -> Distribution:
        def moments() -> Moments:
            return Moments(*(float(part[0]) for part in self.moments(np.array([member]))))

        return Distribution(lambda: PredictiveCDF(self, member), moments, self.solution.least_error)

    # What a few nodes show.

    def on_sketch(self, aspect: str, members: np.ndarray) -> np.ndarray:
        return self[aspect](self.solution.sketch[0][:, None], members)

    @property
    def moving(self) -> bool:
        """Whether the support depends on the parameters."""
        return self.aspects["low"].varies or self.aspects["high"].varies

    def support(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The widest bounds that any node gives."""
        points = self.solution.nodes[0] if self.moving else self.solution.probes[:, :1]
        low, high = (self[end](points[:, None], members) for end in ("low", "high"))
        return np.fmin.reduce(low, axis=1), np.fmax.reduce(high, axis=1)

    def atoms(self, members: np.ndarray) -> np.ndarray:
        """Where each member has its point mass, in a site that has the aspect."""
        return self["atom"](self.solution.bulk[:, None, :1], members)[:, 0]

    @ignore_fp_errors
    def guess(self, members: np.ndarray) -> Guess:
        """Where a family has no centre or width, those of a unit interval near zero stand in."""
        middle, width, low, high = (
            self[aspect](self.solution.bulk[:, None], members)
            for aspect in ("middle", "width", "low", "high")
        )
        inset = np.fmin(1, (high - low) / 2)
        near_zero = np.nan_to_num(np.clip(0.0, low + inset, high - inset))
        middle = np.where(np.isfinite(middle), middle, near_zero)
        noise = np.median(np.where(np.isfinite(width), width, np.fmin(1, high - low)), axis=1)
        left, centre, right = np.quantile(middle, CENTRAL[1:-1], axis=1)
        spread = np.hypot(noise, (right - left) / 2) + 1e-300
        # Where the middles are skewed, as under a log link, they move far less at their centre.
        central = np.fmax(np.sqrt(right - centre) * np.sqrt(centre - left), (right - left) / 6)
        return Guess(centre, spread, noise / (np.hypot(noise, central) + 1e-300))

    @ignore_fp_errors
    def smoothing(self, members: np.ndarray) -> np.ndarray:
        """The share of each spread that is there at a single node: noise, and latent variables."""
        (_, spread, share), bulk = self.guess(members), self.solution.bulk
        first, second = (
            self["middle"](x[:, None], members) for x in (bulk, self.solution.rule.redrawn(bulk))
        )
        latent = np.median(np.nan_to_num(np.abs(first - second), posinf=0), axis=1)
        return np.hypot(share, latent / spread)

    # Means of densities and tails.

    def terms(
        self, aspect: str, points: np.ndarray, members: np.ndarray, x: np.ndarray
    ) -> np.ndarray:
        """The exponential of an aspect. What is NaN has invalid arguments, and holds no mass."""
        values = self[aspect](points, members, x)
        np.exp(np.fmax(values, LEAST_LOG, out=values), out=values)
        return np.subtract(values, np.exp(LEAST_LOG), out=values)

    @ignore_fp_errors
    def mean_of(
        self, aspect: str, members: np.ndarray, x: np.ndarray, floor: ArrayLike
    ) -> Estimate:
        """The mean of a density or a tail, whose log is ``aspect``, at values (b,) or (k, b)."""
        return self.solution.means(
            lambda points, index: self.terms(aspect, points, members[index], x[..., index]),
            len(members),
            floor,
            len(x) if x.ndim > 1 else 0,
            bounded=self.discrete or aspect != "log_prob",
        )

    def small_mean_of(
        self, aspects: Sequence[str], member: np.ndarray, x: np.ndarray, rough: float
    ) -> Estimate:
        """Like `mean_of` at one value, relative to itself. Later aspects only guide the rule."""

        def log_term(aspect: str, points: np.ndarray) -> np.ndarray:
            logs = self[aspect](points.reshape(len(points), 1, -1), member, x)
            return np.fmax(logs, -np.inf).reshape(points.shape[1:])

        return self.solution.mean_of_exp(rough, *(partial(log_term, aspect) for aspect in aspects))

    @ignore_fp_errors
    def rough_mean_of(self, aspect: str, members: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Like `mean_of`, from a few thousand nodes and with no error."""
        points, weights = self.solution.sketch
        parts = [
            self.terms(aspect, points[:, None], members[block], x[block]) @ weights
            for block in blocks(len(x), ROUGH_BLOCK)
        ]
        return np.concatenate([np.empty(0), *parts])

    # Moments.

    def _conditional_moments(
        self, points: np.ndarray, members: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """The mean and variance at points (d, 1, n). A deterministic site has no variance."""
        variance = self["variance"](points, members) if "variance" in self.aspects else 0.0
        return self["mean"](points, members), variance

    def _noise(self, points: np.ndarray, members: np.ndarray) -> np.ndarray:
        """The conditional width, or for want of one the sd, which a tail may inflate."""
        width = self["width"](points, members)
        return np.where(np.isnan(width), np.sqrt(self["variance"](points, members)), width)

    def _missing_moments(self, members: np.ndarray) -> np.ndarray:
        """For both moments (members, 2): 0, or the inf or nan that a conditional one is."""
        probes = self.solution.probes[:, None]
        mean, variance = self._conditional_moments(probes, members)
        valid = self["valid"](probes, members) > 0 if "valid" in self.aspects else True
        moments = np.stack([mean, variance + mean * mean])
        return np.where(~np.isfinite(moments) & valid, moments, 0).sum(axis=2).T

    @ignore_fp_errors
    def moments(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means, the sds, and their errors in sds."""
        m, v = self._conditional_moments(self.solution.bulk[:, None], members)
        centre = np.median(m, axis=1)
        squares = (m - centre[:, None]) ** 2 + np.where(np.isfinite(v), v, 0)
        unit = np.sqrt(np.median(squares, axis=1))
        unit = np.where(unit > 0, unit, np.abs(centre) + 1e-150)
        missing = self._missing_moments(members)
        member, power = np.nonzero(missing == 0)

        def standardised(points: np.ndarray, index: np.ndarray) -> np.ndarray:
            distinct, back = np.unique(member[index], return_inverse=True)
            m, v = self._conditional_moments(points, members[distinct])
            z = (m - centre[distinct, None]) / unit[distinct, None]
            z[np.isnan(z)] = 0  # where there is no mean, the variance is infinite
            values = np.stack([z, z * z + v / unit[distinct, None] ** 2])[power[index], back]
            return np.where(np.isnan(values), 0, values)

        means, errors = np.zeros((2, len(members), 2))
        means[member, power], errors[member, power] = self.solution.means(
            standardised, len(member), 1.0, growing=True
        )
        (first, second), errors = means.T, np.where(np.isinf(means), 0, errors)
        sd = np.where(
            np.isinf(means).any(axis=1), np.inf, np.sqrt(np.maximum(second - first**2, 0))
        )
        sd += np.abs(missing[:, 1])
        scale = np.where(np.isfinite(sd) & (sd > CONSTANT), sd, 1 + np.abs(first))
        error = np.nan_to_num(errors / np.column_stack([scale, 2 * scale**2]), posinf=0).max(axis=1)
        mean = centre + unit * first
        mean = np.where(missing[:, 0] == 0, mean, missing[:, 0])
        if "variance" in self.aspects:
            # The mean is undefined if even the size of the noise has none.
            heavy = np.flatnonzero(np.isfinite(mean) & np.isinf(second))
            noise = self.solution.means(
                lambda at, i: self._noise(at, members[heavy[i]]), len(heavy)
            )
            mean[heavy[np.isinf(noise.value)]] = np.nan
        return mean, np.where(np.isnan(mean), np.nan, unit * sd), error

    def with_moments(
        self, name: str, members: np.ndarray, quantiles: Estimate, gaps: bool = False
    ) -> Estimate:
        """The summary rows of those members whose quantiles are not NaN.

        With ``gaps``, moments that a default fit cannot give are NaN, and are not refused.
        """
        rows = np.column_stack([np.full((len(members), 2), np.nan), quantiles.value])
        errors = np.zeros(len(members))
        if (done := ~np.isnan(rows[:, -1])).any():
            rows[done, 0], rows[done, 1], errors[done] = self.moments(members[done])
        try:
            self.fitted.accept(errors.max(initial=0), f"A mean or sd of {name!r}")
        except AccuracyError as refusal:
            if not gaps or self.fitted.tol or self.solution.draws:
                raise
            warn_of_gap(name, refusal)
            lost = ~(errors <= WORST_USABLE)
            rows[lost, :2], errors[lost] = np.nan, 0
        return Estimate(rows, np.maximum(errors, quantiles.error))

    # Tables of a discrete site.

    def table(self, members: np.ndarray, floor: float) -> tuple[np.ndarray, Estimate] | None:
        """Values and their probabilities (members, values), if a discrete site is worth listing."""
        values = self.listing(members, SHORT_TABLE if "log_cdf" in self.aspects else LONG_TABLE)
        if values is None:
            return None
        mass, error = self.mean_of(
            "log_prob", members, np.outer(values, np.ones(len(members))), floor
        )
        return values, Estimate(mass.T, error.T)

    def listing(self, members: np.ndarray, most: int) -> np.ndarray | None:
        """The integers that hold all but 1e-9 of the members' mass, unless they are too many."""
        if not self.discrete:
            return None
        lows, highs = self.support(members)
        low, high, count = lows.min(), highs.max(), 2 * SHORT_TABLE
        if high - low < most:
            return np.arange(low, high + 1)
        while np.isfinite(low) and count <= most:
            values = low + np.arange(count)
            pairs = np.repeat(members, count), np.tile(values, len(members))
            mass = self.rough_mean_of("log_prob", *pairs).reshape(-1, count)
            upper_half = mass[:, count // 2 :].sum(axis=1)
            if mass.sum(axis=1).min() > LISTED and upper_half.max() < UNLISTED:
                return values
            count *= 2
        return None

    # Quantiles.

    def mean_quantiles(self, members: np.ndarray, q: np.ndarray) -> Estimate:
        """Those of a deterministic site, with NaN for members that need work of their own."""
        return self.fitted.quantiles(lambda at, i: self["mean"](at, members[i]), len(members), q)

    @property
    def table_error(self) -> float:
        """A bound on the `CDF.error` of the quantiles of a table."""
        return max(self.fitted.aim, self.solution.error)

    def _by_side(self, masses: Callable[[str, np.ndarray, np.ndarray], np.ndarray]) -> Tail:
        """From a function of an aspect, some values, and the quantiles that they are trials for."""

        def tail(x: np.ndarray, rows: np.ndarray, upper: np.ndarray) -> np.ndarray:
            mass = np.empty(len(rows))
            for aspect, side in ("log_cdf", ~upper), ("log_sf", upper):
                mass[side] = masses(aspect, x[side], rows[side]) if side.any() else 0
            return mass

        return tail

    def _tail(self, members: np.ndarray, floor: np.ndarray | None = None) -> Tail:
        """Exact to the aim over these floors or, with none, rough."""

        def masses(aspect: str, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
            if floor is None:
                return self.rough_mean_of(aspect, members[rows], x)
            mass, error = self.mean_of(aspect, members[rows], x, floor[rows])
            self.fitted.accept(error.max(), "The predictive distribution")
            return mass

        return self._by_side(masses)

    def _steering_tail(self, members: np.ndarray, errors: np.ndarray) -> Tail:
        """On the smallest of the rule's samples. It writes its latest ``errors``."""
        sample = next(self.solution.rule.replicates())
        points = sample.interleaved()

        def masses(aspect: str, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
            mass, errors[rows] = sample.mean(self.terms(aspect, points, members[rows], x))
            return mass

        return self._by_side(masses)

    def _table_tail(self, members: np.ndarray, q: np.ndarray, tol: np.ndarray, exact: Tail) -> Tail:
        """One that is only as good as the search for each quantile needs at each of its steps."""
        levels, density = np.minimum(q, 1 - q), _normal_density(q)
        allowed, margin = QUANTILE_ALLOWANCE * self.table_error * density, tol * density

        def masses(aspect: str, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
            mass = self.solution.masses_against(
                lambda points, i: self.terms(aspect, points, members[rows[i]], x[i]),
                *(levels[rows], allowed[rows], margin[rows]),
            )
            left = np.isnan(mass)
            mass[left] = exact(x[left], rows[left], q[rows[left]] > 0.5)
            return mass

        return self._by_side(masses)

    @ignore_fp_errors
    def ppf(
        self, members: np.ndarray, q: np.ndarray, exact: bool = True, *, table: bool = False
    ) -> np.ndarray:
        """One quantile of each member, at a level strictly between 0 and 1.

        Those of a ``table`` are found on no more of the nodes than its digits need.
        """
        if "atom" not in self.aspects:
            return self._invert(members, q, exact, table)
        x = self.atoms(members)
        rows, tail = np.arange(len(q)), self._tail(members, np.ones(len(q)) if exact else None)
        below, through = (tail(at, rows, rows < 0) for at in (just_below(x), x))
        if (apart := (q <= below) | (q > through)).any():
            x[apart] = self._invert(members[apart], q[apart], exact, table)
        return x

    def _invert(self, members: np.ndarray, q: np.ndarray, exact: bool, table: bool) -> np.ndarray:
        """The rough CDF is inverted first, which leaves the exact one a step or two to take."""
        distinct, back = np.unique(members, return_inverse=True)
        centre, spread, _ = (part[back] for part in self.guess(distinct))
        low, high = (end[back] for end in self.support(distinct))

        def invert(tail: Tail, guess: Quantiles, tol: np.ndarray | float) -> Quantiles:
            width = JUMP_WIDTH * tol * spread
            return invert_from(
                tail, q, guess, tol=tol, width=width, support=(low, high), discrete=self.discrete
            )

        floor = np.minimum(TAIL_FLOOR * np.minimum(q, 1 - q), 1)
        tol = min(QUANTILE_ALLOWANCE * self.fitted.aim, 3 * LOOSEST)
        if table and self.solution.has_replicates:
            guess, tols = Quantiles(centre + spread * ndtri(q), spread), np.full(len(q), tol)
            if not self.discrete:
                steering = self._steering_tail(members, errors := np.zeros(len(q)))
                near = invert(steering, guess, STEERED)
                smooth = ~np.isnan(scale := local_scales(steering, q, near))
                guess = Quantiles(near.x, np.where(smooth, scale, spread))
                slope_error = errors / (2 * DIFFERENCE * _normal_density(q))
                tols[smooth] = np.clip(tol / slope_error[smooth], tol, LAST_STEP)
            tail = self._table_tail(members, q, tols, self._tail(members, floor))
            return invert(tail, guess, tols).x
        x, scale = invert(self._tail(members), Quantiles(centre, spread), LOOSEST)
        if not exact:
            return x
        # The rough CDF is level between its nodes, if the noise is narrower than their gaps.
        scale = np.minimum(scale, spread + 2 * np.abs(x - centre))
        return invert(self._tail(members, floor), Quantiles(x, scale), tol).x


class PredictiveCDF(CDF):
    """The predictive CDF of one element of a site."""

    def __init__(self, site: PredictiveMixtures, member: int) -> None:
        self._site, self._member, self.discrete = site, np.array([member]), site.discrete
        self.atom = float(site.atoms(self._member)[0]) if "atom" in site.aspects else None

    @cached_property
    def _guess(self) -> Guess:
        return self._site.guess(self._member)

    @cached_property
    def error(self) -> float:
        """It is more than the fit's only where narrow noise makes the CDF a mean of steps, as it
        may at some of the hyperparameters of any hierarchy."""
        wide = self._guess.noise_share[0] > NARROW and not self._site.solution.factorisation
        if self.discrete or wide:
            return 0.0
        x, upper = self.rough_ppf(CENTRAL), CENTRAL > 0.5
        errors = [
            self._site.mean_of(aspect, self._member.repeat(side.sum()), x[side], FLOOR).error
            for aspect, side in (("log_cdf", ~upper), ("log_sf", upper))
        ]
        return float((np.concatenate(errors) / _normal_density(CENTRAL)).max() / QUANTILE_ALLOWANCE)

    def _mean(self, aspects: Sequence[str], x: np.ndarray, unit: float = 1.0) -> np.ndarray:
        """That of the first aspect. The rule resolves the others along with it."""
        site, units = self._site, np.array([unit, 1, 1])[: len(aspects), None]

        def terms(points: np.ndarray, index: np.ndarray) -> np.ndarray:
            members = self._member.repeat(len(index))
            return (
                np.array([site.terms(a, points, members, x[index]) for a in aspects])
                / units[..., None]
            )

        means, errors = site.solution.means(terms, len(x), FLOOR, len(aspects))
        value, error = means[0] * unit, errors.max(axis=0) * unit
        faint = value < np.maximum(error / ROUGH_TAIL, FAINT * unit)
        for i in np.flatnonzero(faint).tolist() if len(x) <= MOST_FAR_TAILS else ():
            again = site.small_mean_of(aspects, self._member, x[i : i + 1], FLOOR * value[i])
            if np.isfinite(again.value) and again.error < max(error[i], again.value):
                value[i], error[i] = again
        worst = np.nan_to_num(error / np.maximum(value, unit)).max()
        site.fitted.accept(worst, "The predictive distribution")
        return np.maximum(value, 0)

    def density(self, x: np.ndarray) -> np.ndarray:
        if self.atom is not None:  # the family gives a probability there
            x = np.where(x == self.atom, -just_below(-x), x)
        # A spike can fall between all the nodes. The step of the CDF beside it cannot be missed.
        steps = () if self._guess.noise_share[0] > NARROW else ("log_cdf", "log_sf")
        return self._mean(("log_prob", *steps), x, 1 / max(self._guess.spread[0], self.discrete))

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return np.minimum(self._mean(["log_cdf"], x), 1)

    def sf(self, x: np.ndarray) -> np.ndarray:
        return np.minimum(self._mean(["log_sf"], x), 1)

    def ppf(self, q: np.ndarray) -> np.ndarray:
        return with_ends(q, lambda q: self._site.ppf(self._member.repeat(len(q)), q), self._end)

    def rough_ppf(self, q: np.ndarray) -> np.ndarray:
        return self._site.ppf(self._member.repeat(len(q)), q, exact=False)

    def _end(self, side: int) -> float:
        """An end of the support: the extreme, over the posterior, of the conditional one."""
        site, aspect = self._site, ("low", "high")[side]
        if not site.aspects[aspect].varies:
            return site.support(self._member)[side][0]
        end = site.solution.distribution(site[aspect].one(self._member[0]), discrete=self.discrete)
        return end.ppf(np.array([float(side)]))[0]

    def plot_points(self) -> tuple[np.ndarray, np.ndarray]:
        quantiles = self.rough_ppf(PLOT_LEVELS)
        low, high = quantiles[PLOT_BULK]
        even = np.linspace(low, high, EVEN_INTEGERS if self.discrete else EVEN_POINTS)
        x = np.union1d(quantiles, even)
        if self.discrete:
            x = np.arange(x[0], x[-1] + 1) if x[-1] - x[0] < LONG_TABLE else np.unique(np.rint(x))
            return x, self._site.rough_mean_of("log_prob", self._member.repeat(len(x)), x)
        x = x[np.r_[True, np.diff(x) > CROWDED * np.gradient(x)[1:]]]
        mass = np.diff(self._site.rough_mean_of("log_cdf", self._member.repeat(len(x)), x))
        return (x[1:] + x[:-1]) / 2, mass / np.diff(x)
