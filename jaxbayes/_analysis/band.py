"""Pointwise quantiles of a curve: a user's function of one input, or a site along one predictor."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes._analysis.columns import columns_of, is_logarithmic, predictors_of
from jaxbayes._core.limits import FEW
from jaxbayes._inference import checks, derived, new_groups
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._inference.predictor import DRAWS, Predictor, predictive_models_of
from jaxbayes._model.elements import Elements
from jaxbayes._model.predictions.outcomes import PredictiveModel
from jaxbayes._model.predictions.simulate import simulate
from jaxbayes._model.target import Target
from jaxbayes._model.tracing.data import clean
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._solution.rule import ROUGH_ERROR
from jaxbayes.errors import DataError, JaxBayesError

POINTS = 200
"""The inputs of a band, unless the user gives them."""
PLOTTED_DRAWS = 20_000
"""For the plotted band of an outcome, whose error is then less than the width of a line."""
BENT, MOST_BENT, PIECES, ROUNDS = 0.02, 16, 8, 3
"""A drawn point is at a bend if it is this share of the range off the chord of its neighbours. So
many of the steps beside such points are each cut into pieces, in up to so many rounds."""
SPARSER = 4
"""With more than two parameters each input is costly, so a plot starts from one in so many."""
PROBES, MOST_COMPARED, SAME_RATIO = 4, 10_000, 1e-6
"""An outcome's mean is a multiple of the curve if their ratio agrees this well at so many draws. It
is not looked for in more rows than a picture can show."""


class BandCurve:
    """A curve's name and input, and its values at any inputs."""

    def __init__(
        self,
        fitted: FittedModel,
        curve: Any,
        over: str | None,
        at: Mapping[str, Any] | None,
        series: bool,
    ) -> None:
        self.fitted, self.curve, self.at, self.series = fitted, curve, dict(at or {}), series
        target = fitted.target
        self._over, self.discrete = over, False
        if isinstance(curve, str):
            known = [
                name for name, site in target.program.trace.sites.items() if site.role != "latent"
            ]
            if curve not in known:
                raise checks.unknown(curve, known, "outcome or deterministic site")
            self.name, self.argument = curve, None
        else:
            self.argument = _input_of(curve, target)
            self.name = getattr(curve, "__name__", "").replace("<lambda>", "")
        if over is not None and over not in self.columns:
            raise checks.unknown(over, self.columns, "predictor column")

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The predictors, with any observed column that the user has named as one."""
        target = self.fitted.target
        own = target.roles.observed.get(self.name, ()) if self.argument is None else ()
        named = {self._over, self.argument, *self.at, *predictors_of(target)}
        return {k: x for k, x in columns_of(target).items() if k in named and (k,) not in own}

    @cached_property
    def over(self) -> str | None:
        """The column that the input stands for, which a function may do without."""
        free = [name for name in self.columns if name not in self.at]
        free = [name for name in free if len(np.unique(self.columns[name])) > 1] or free
        only = free[0] if len(free) == 1 else None
        over = self._over or (self.argument if self.argument in self.columns else only)
        if over is None and self.argument is None:
            raise JaxBayesError(f"Say with over= which of the columns {free} the band runs along.")
        return over

    def labels(self, column: str | None) -> tuple[str, ...] | None:
        return None if column is None else self.fitted.labels.argument(column)

    def shown(self, column: str | None, values: Any) -> Any:
        """Codes as their labels, and any other values as they are."""
        labels = self.labels(column)
        return values if labels is None else np.array(labels, object)[np.asarray(values, int)]

    def inputs(self, xs: Any, log: bool = False) -> np.ndarray:
        """The user's inputs or, by default, an even spread over the data, on their own scale."""
        if xs is None:
            if self.over is None or self.over in self.fitted.target.source.invented:
                raise JaxBayesError(
                    f"Give the values of {self.argument or self.over!r} at which to find the band."
                )
            levels = np.unique(column := self.columns[self.over] * 1)
            # A run of consecutive integers may be an index, which has nothing in between.
            is_index = column.dtype.kind != "f" and levels[0] == 0 and len(levels) == levels[-1] + 1
            if is_index or self.labels(self.over):
                return levels
            low, high = np.nanmin(column), np.nanmax(column)
            if high <= 0 or self.series or not (log or is_logarithmic(levels)):
                return np.linspace(low, high, POINTS)
            first = levels[levels > 0][0]
            before = (
                np.linspace(0, first, POINTS // 10, endpoint=False) if low == 0 else np.empty(0)
            )
            return np.r_[before, np.geomspace(first, high, POINTS - len(before))]
        if labels := self.labels(self.over):
            for x in xs:
                if x not in labels and x not in range(len(labels)):
                    raise checks.unknown(x, labels, f"label of {self.over!r} named")
            xs = [labels.index(x) if x in labels else x for x in xs]
        x = clean("xs", list(xs) if isinstance(xs, range) else xs)
        if not isinstance(x, np.ndarray) or x.ndim != 1 or not len(x) or not np.isfinite(x).all():
            raise DataError(f"xs must be a flat sequence of finite numbers, not {xs!r:.80}.")
        return x

    @cached_property
    def held(self) -> dict[str, Any]:
        """The user's values and, for a site, the median of each other column."""
        others = [k for k in self.columns if k != self.over and self.argument is None]
        medians = {k: np.nanquantile(self.columns[k] * 1, 0.5, method="lower") for k in others}
        return {k: self.shown(k, x) for k, x in medians.items()} | self.at

    @cached_property
    def group(self) -> dict[str, Any]:
        """The held values that choose rows of the data: the user's, and those of labels."""
        chosen = [k for k in self.held if k in self.columns and (k in self.at or self.labels(k))]
        return {k: self.held[k] for k in chosen if k != self.over and np.ndim(self.held[k]) == 0}

    @property
    def medians(self) -> dict[str, Any]:
        """The other held values, of the columns that vary among the rows that are drawn."""
        rest = (k for k in self.held if k in self.columns and k not in self.at | self.group)
        return {k: self.held[k] for k in rest if len(np.unique(self.columns[k])) > 1}

    def _predictive_model(self, x: np.ndarray) -> PredictiveModel:
        data = {k: np.full(len(x), v) if k in self.columns else v for k, v in self.held.items()}
        data[str(self.over)] = self.shown(self.over, x)
        ((_, predictive),) = predictive_models_of(self.fitted, [data], self.series, same_rows=False)
        if self.name in predictive.withheld:
            raise DataError(predictive.withheld[self.name])
        if predictive.sites[self.name].shape != x.shape:
            raise JaxBayesError(
                f"The site {self.name!r} does not have one value for each value of {self.over!r}."
            )
        return predictive

    def _elements(self, x: np.ndarray) -> Elements:
        signature, target = inspect.signature(self.curve), self.fitted.target
        rest = [p for p in signature.parameters.values() if p.name != self.argument]

        def along(**sites: Any) -> Any:
            def at(value: Any) -> Any:
                return self.curve(**sites, **{str(self.argument): value})

            return jax.vmap(at)(jnp.array(x))

        along.__signature__ = signature.replace(parameters=rest)  # type: ignore[attr-defined]
        values = target.sites.function(along)
        if values.size != len(x):
            raise JaxBayesError(
                f"The curve must return a scalar for each {self.argument}, not {values.shape[1:]}."
            )
        return values.elements

    @ignore_fp_errors
    def quantiles(self, x: np.ndarray, q: np.ndarray, rough: bool = False) -> Estimate:
        """Rows ``(len(x), len(q))``. With ``rough``, it is only good enough to draw."""
        fitted = self.fitted
        if self.argument is not None:
            elements = self._elements(x)
        else:
            predictive = self._predictive_model(x)
            self.discrete = predictive.sites[self.name].discrete
            if self.discrete or (value := predictive.value(self.name)) is None:
                return self._outcome_quantiles(predictive, len(x), q, rough)
            elements = value.elements
        solution = fitted.solution
        for block in blocks(len(x)):
            derived.refuse_nan(fitted, elements(solution.probes[:, None], block), "the curve")
        table, errors = np.full((len(x), len(q)), np.nan), np.zeros(len(x))
        if not rough:
            table, errors = fitted.quantiles(elements, len(x), q)
        elif len(fitted.target.axes) != FEW or self._suits_the_grid(elements, len(x) // 2, q):
            table = solution.quantiles(elements, len(x), q)
        for row in np.flatnonzero(np.isnan(table).any(axis=1)).tolist():
            if rough or not fitted.tol:
                table[row] = solution.rule.rough_quantiles(elements.one(row), q)
                errors[row] = max(errors[row], ROUGH_ERROR)
            if np.isnan(table[row]).any():
                distribution = solution.distribution(elements.one(row))
                table[row] = fitted.checked(self.name or "curve", distribution).ppf(q)
                errors[row] = distribution.cdf_error
        return Estimate(table, errors)

    def _suits_the_grid(self, elements: Elements, row: int, q: np.ndarray) -> bool:
        """Whether one input has exact quantiles at once. Each failure costs a grid of its own."""

        def one(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return elements(points, rows + row)

        return not np.isnan(self.fitted.solution.quantiles(one, 1, q)).any()

    def outline(self, x: np.ndarray, q: np.ndarray, refine: bool) -> tuple[np.ndarray, np.ndarray]:
        """Sorted inputs and rough quantiles. With `refine`, more of them lie at bends."""
        refine = refine and not self.series and x.dtype.kind == "f" and not self.labels(self.over)
        if refine and len(self.fitted.target.axes) >= FEW:
            x = np.r_[x[:-1:SPARSER], x[-1]]
        table = self.quantiles(x, q, rough=True).value
        for _ in range(ROUNDS if refine and not self.discrete else 0):
            share = ((x[1:-1] - x[:-2]) / np.maximum(x[2:] - x[:-2], np.finfo(float).tiny))[:, None]
            chord = table[:-2] + share * (table[2:] - table[:-2])
            bend = np.pad(np.abs(table[1:-1] - chord).max(axis=1), 1)
            bend = np.maximum(bend[1:], bend[:-1])
            steps = np.argsort(-bend)[: min((bend > BENT * np.ptp(table)).sum(), MOST_BENT)]
            if not len(steps):
                break
            more = (
                x[steps, None] + np.diff(x)[steps, None] * np.arange(1, PIECES) / PIECES
            ).ravel()
            x, order = np.unique(np.r_[x, more], return_index=True)
            table = np.r_[table, self.quantiles(more, q, rough=True).value][order]
        return x, table

    def _outcome_quantiles(
        self, predictive: PredictiveModel, count: int, q: np.ndarray, rough: bool
    ) -> Estimate:
        fitted, predictive = new_groups.with_new_groups(self.fitted, predictive)
        predictor, table = Predictor(fitted, predictive), np.full((count, len(q)), np.nan)
        errors = np.zeros(count)
        for block in blocks(0 if rough else count):
            rows, errors[block] = predictor.rows(self.name, block, q)
            table[block] = rows[:, 2:]
            for row in block[np.isnan(table[block, -1])]:
                if distribution := predictor.exact_distribution(self.name, row):
                    fitted.accept(distribution.error, f"The distribution of {self.name!r}")
                    table[row], errors[row] = distribution.ppf(q), distribution.error
        if (missing := np.isnan(table).any(axis=1)).any():
            errors[missing] = 2 / DRAWS**0.5 + fitted.solution.error
            if not rough:
                fitted.accept(2 / DRAWS**0.5, f"The distribution of {self.name!r}")
            rng = np.random.default_rng(0)
            points = fitted.solution.draw(PLOTTED_DRAWS if rough else DRAWS, rng)
            draws = simulate(predictive, points, rng, [self.name])[self.name][:, missing]
            table[missing] = np.quantile(draws, q, 0, method="inverted_cdf").T
        return Estimate(table, errors)

    @ignore_fp_errors
    def observations(self) -> "Observations | None":
        """The data, on the curve's scale if an outcome's mean is a known multiple of the curve."""
        target = self.fitted.target
        if self.over is None or target.source.prior:
            return None
        x = self.columns[self.over]
        kept = np.ones(len(x), bool)
        for name, value in self.group.items():
            if (column := self.columns[name]).shape == x.shape:
                kept &= (self.shown(name, column) if isinstance(value, str) else column) == value
        rows = np.flatnonzero(kept)
        outcomes = {
            name: y
            for name, y in observed(target).items()
            if y.shape == x.shape and (self.over,) not in target.roles.observed.get(name, ())
        }
        if self.name in outcomes and self.argument is None:
            return Observations(rows, x[rows], outcomes[self.name][rows], self.name, False)
        if not outcomes or not 0 < len(rows) <= MOST_COMPARED:
            return Observations(rows, x[rows])
        points = self.fitted.solution.draw(PROBES, np.random.default_rng(0))[:, None]
        given = {k: self.shown(k, v) for k, v in self.columns.items()}
        given = given if any((k,) in target.roles.outcomes for k in given) else {}
        ((_, predictive),) = predictive_models_of(self.fitted, [given or None], False)
        curve = self._elements(x) if self.argument else target.sites.value(self.name).elements
        for name, y in outcomes.items():
            if mean := predictive.mean(name):
                ratio = mean.elements(points, rows) / curve(points, rows)
                if not (np.ptp(ratio, axis=1) > SAME_RATIO * np.abs(ratio[:, 0])).any():
                    factor = ratio[:, 0]
                    scaled = bool((np.abs(factor - 1) > SAME_RATIO).any())
                    y = y[rows] / factor if scaled else y[rows]
                    return Observations(rows, x[rows], y, name, scaled)
        return Observations(rows, x[rows])


class Observations(NamedTuple):
    rows: np.ndarray
    x: np.ndarray
    y: np.ndarray | None = None
    site: str = ""
    scaled: bool = True
    """Whether `y` has been divided to match the curve."""


def observed(target: Target) -> dict[str, np.ndarray]:
    """The values of each observed site, with NaN where they are masked."""
    return {
        name: np.where(unmasked, values, np.nan) if values.shape == unmasked.shape else values
        for name, (values, unmasked) in target.rows.observed.items()
    }


def _input_of(curve: Callable[..., Any], target: Target) -> str:
    if not callable(curve):
        raise JaxBayesError(f"The curve must be a function or the name of a site, not {curve!r}.")
    others = [
        p.name
        for p in inspect.signature(curve).parameters.values()
        if p.name not in target.sites and p.default is p.empty and p.kind != p.VAR_KEYWORD
    ]
    if len(others) != 1:
        raise JaxBayesError(
            "Exactly one argument of the curve, its input, must not be the name of a site, but "
            f"that is true of {others}. The sites are {list(target.sites)[: checks.MOST_LISTED]}."
        )
    return others[0]
