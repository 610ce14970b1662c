"""The marginals of an array that is a function of the point: a site, or a user's function."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxbayes._inference import checks, derived, summary
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._inference.marginal import Marginal
from jaxbayes._inference.marginals import Marginals
from jaxbayes._model.expression import Expression
from jaxbayes._model.labels import Labels
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes.errors import JaxBayesError


class Derived(Marginals):
    """A mapping from each element of a derived array, such as ``"derived[0]"``, to its `Marginal`.

    A position or a label alone, as in ``result[0]`` or ``result["Paris"]``, is a key too. It has
    the ``summary`` and ``sample`` of a `Prediction`.

    Examples
    --------
    >>> import jaxbayes as jb, jax.numpy as jnp, numpyro, numpyro.distributions as dist
    >>> def coin(flips, heads=None):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(flips, p), obs=heads)
    >>> both = jb.fit(coin, {"flips": 3, "heads": 2}).derive(lambda p: jnp.array([p, 1 - p]))
    >>> both.summary()["mean"].round(4).tolist()
    [0.6, 0.4]
    """

    def __init__(self, fitted: FittedModel, name: str, x: Expression, labels: Labels) -> None:
        super().__init__({name: x.shape}, labels)
        self._fitted, self._name, self._x = fitted, name, x

    def __getitem__(self, label: Any) -> Marginal:
        parts = label if isinstance(label, tuple) else (label,)
        if label not in self and all(isinstance(x, numbers.Integral | str) for x in parts):
            element = f"{self._name}[{', '.join(map(str, parts))}]"
            label = element if element in self else label
        return super().__getitem__(label)

    def _marginal(self, label: str) -> Marginal:
        return derived.of_function(self._fitted, label, self._x.element(self._places[label][1]))

    def draw(self, n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return {self._name: np.moveaxis(self._x(self._fitted.solution.draw(n, rng)), -1, 0)}

    def within(self, tol: float) -> "Derived":
        return type(self)(self._fitted.within(tol), self._name, self._x, self.labels)

    @ignore_fp_errors
    def _together(self, name: str, members: np.ndarray, q: np.ndarray) -> Estimate:
        fitted, x, table = self._fitted, self._x, summary.blank(len(members), q)
        if x.size <= derived.MOST_SPLIT or x.discrete or x.levels or not 0 < q[0] <= q[-1] < 1:
            return table
        if np.isnan(x.elements(fitted.solution.probes[:, None], members)).any():
            return table  # its marginal names the element
        from jaxbayes._inference.predictive_mixture import PredictiveMixtures

        site = PredictiveMixtures(fitted, {"mean": x}, False)
        return site.with_moments(name, members, site.mean_quantiles(members, q), gaps=True)


class _Site(Derived):
    def _marginal(self, label: str) -> Marginal:
        return derived.marginal(self._fitted, label)


def derive(fitted: FittedModel, f: Callable[..., Any]) -> Marginal | Derived:
    sites, name = fitted.target.sites, derived.name_of(f)
    if (x := sites.function(f)).size == 1:
        return derived.of_function(fitted, name, x)
    return Derived(fitted, name, x, sites.labels_of(name, x))


def _parameter_rows(fitted: FittedModel, q: np.ndarray, wanted: list[int]) -> Estimate:
    solution = fitted.solution
    rows = np.column_stack([solution.mean, solution.sd, solution.parameter_quantiles(q)])[wanted]
    errors = np.full(len(rows), max(solution.error, solution.aim))
    for row in np.flatnonzero(np.isnan(rows[:, -1])):
        distribution = derived.marginal(fitted, fitted.target.names[wanted[row]]).distribution
        rows[row, 2:], errors[row] = distribution.ppf(q), distribution.error
    unknown = np.flatnonzero(np.isin(wanted, solution.unknown))  # this says why they are nan
    marginals = (derived.marginal(fitted, fitted.target.names[wanted[row]]) for row in unknown)
    rows[unknown], errors[unknown] = summary.rows(marginals, q)
    return Estimate(rows, errors)


def site_rows(
    fitted: FittedModel, sites: Iterable[str] | None, q: np.ndarray
) -> tuple[list[str], Estimate]:
    """The names and summary rows of some sites or elements, and by default of the parameters."""
    target, names, parts = fitted.target, [], []
    if sites is None:
        return fitted.shown_names, _parameter_rows(fitted, q, list(range(len(target.names))))
    place = {name: i for i, name in enumerate(fitted.shown_names)}
    for name in checks.names(sites):
        site, element = target.sites.locate(name)
        if target.sites[site].role == "observed":
            raise JaxBayesError(
                f"The site {site!r} is observed, so it has no posterior. Use predict().summary()."
            )
        own = fitted.labels.names(site)
        own = own if element is None else [own[element]]
        if len(own) > 1 and target.sites[site].role == "deterministic":
            parts.append(_Site(fitted, site, target.sites.value(site), fitted.labels).rows(site, q))
        elif len(own) > derived.MOST_SPLIT and all(x in place for x in own):
            parts.append(_parameter_rows(fitted, q, [place[x] for x in own]))
        elif own:
            parts.append(summary.rows((derived.marginal(fitted, x) for x in own), q))
        names += own
    return names, summary.stacked(parts, q)
