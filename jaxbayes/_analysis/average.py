"""The model average: each model's answer, mixed in proportion to that model's probability.

Hoeting, Madigan, Raftery and Volinsky (1999), "Bayesian model averaging: a tutorial".
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbayes._analysis.compare import log_evidences, probabilities, why_no_evidence
from jaxbayes._inference import derived, summary
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._inference.marginal import Marginal
from jaxbayes._inference.marginals import Marginals
from jaxbayes._inference.predict import Prediction, predict
from jaxbayes._jax.placement import keeps_devices
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._univariate.base import Distribution
from jaxbayes._univariate.mixture import mixture
from jaxbayes.errors import JaxBayesError


class _Mixing(NamedTuple):
    """The models' probabilities, and the error that their evidences leave in those."""

    weights: np.ndarray
    error: float

    def marginal(self, name: str, parts: Sequence[Marginal]) -> Marginal:
        def distribution() -> Distribution:
            return mixture([part.distribution for part in parts], self.weights, self.error)

        def draw(n: int, rng: np.random.Generator) -> np.ndarray:
            counts = rng.multinomial(n, self.weights)
            return rng.permutation(np.concatenate([x.draw(k, rng) for x, k in zip(parts, counts)]))

        return Marginal(name, distribution, draw)


@keeps_devices
class Average:
    """Several models, weighted by their posterior probabilities. ``jb.average`` makes it.

    Examples
    --------
    The examples of the methods go on from this one.

    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(heads, strength):
    ...     p = numpyro.sample("p", dist.Beta(strength, strength))
    ...     numpyro.sample("heads", dist.Binomial(10, p), obs=heads)
    >>> both = jb.average({a: jb.fit(coin, {"heads": [9, 8], "strength": a}) for a in (1.0, 50.0)})
    >>> round(both.probabilities[1.0], 3)
    0.955
    """

    def __init__(self, fits: Mapping[Any, FittedModel], weights: np.ndarray) -> None:
        self._probabilities = dict(zip(fits, weights.tolist()))
        self._fits = {name: fit for name, fit in fits.items() if self._probabilities[name] > 0}
        error = max(fit.solution.error for fit in self._fits.values())
        self._mixing = _Mixing(weights[weights > 0], error)

    @property
    def probabilities(self) -> dict[Any, float]:
        """The posterior probability of each model."""
        return dict(self._probabilities)

    def derive(self, functions: Mapping[Any, Callable[..., Any]]) -> Marginal:
        """Average one quantity over the models.

        Parameters
        ----------
        functions : mapping
            By each model's name, the quantity as a scalar function of that model's sites.

        Returns
        -------
        Marginal
            The mixture of the models' distributions.

        Raises
        ------
        JaxBayesError
            If a model has no function.

        Examples
        --------
        >>> print(f"{both.derive({1.0: lambda p: p, 50.0: lambda p: p}).mean():.3f}")
        0.806
        """
        if not isinstance(functions, Mapping) or functions.keys() != self._probabilities.keys():
            raise JaxBayesError(
                f"Give a mapping with one function for each of {list(self._probabilities)}: "
                "parameters that share a name need not share a meaning."
            )
        parts = [derived.derive(fit, functions[name]) for name, fit in self._fits.items()]
        return self._mixing.marginal("derived", parts)

    def predict(self, data: Any = None, *, series: bool = False) -> Prediction:
        """Average the predictions of the sites that all the models have.

        Parameters
        ----------
        data, series : optional
            As for `Posterior.predict`. Each model takes the entries that are its arguments.

        Returns
        -------
        Prediction
            Each marginal is the mixture of the models' own.

        Raises
        ------
        JaxBayesError
            If the models share no site of one name and shape.

        Examples
        --------
        >>> print(f"{both.predict()['heads'].mean():.2f}")
        8.06
        """
        parts = [predict(fit, self._inputs_of(fit, data), series) for fit in self._fits.values()]
        return _AveragedPrediction(self._mixing, parts)

    def _inputs_of(self, fit: FittedModel, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        known = {name for other in self._fits.values() for name in other.target.data}
        return {k: v for k, v in data.items() if k in fit.target.data or k not in known}

    def __repr__(self) -> str:
        shares = ", ".join(f"{name!r}: {p:.4g}" for name, p in self._probabilities.items())
        return f"Average({{{shares}}})"


class _AveragedPrediction(Prediction):
    def __init__(self, mixing: _Mixing, parts: list[Prediction]) -> None:
        shared = {
            k: v for k, v in parts[0].shapes.items() if all(x.shapes.get(k) == v for x in parts)
        }
        if not shared:
            raise JaxBayesError(
                f"The models share no site of one name and shape: {[x.shapes for x in parts]}."
            )
        Marginals.__init__(self, shared, parts[0].labels)
        self._mixing, self._parts = mixing, parts
        self.outcomes = [name for name in parts[0].outcomes if name in shared]
        self.withheld = {name: why for part in parts for name, why in part.withheld.items()}

    def _marginal(self, label: str) -> Marginal:
        position = self.labels.positional(label)
        return self._mixing.marginal(label, [part[position] for part in self._parts])

    def _together(self, name: str, members: np.ndarray, q: np.ndarray) -> Estimate:
        return summary.blank(len(members), q)

    def within(self, tol: float) -> Prediction:
        return _AveragedPrediction(self._mixing, [part.within(tol) for part in self._parts])

    def draw(self, n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        counts, order = rng.multinomial(n, self._mixing.weights), rng.permutation(n)
        draws = [part.draw(count, rng) for part, count in zip(self._parts, counts)]
        return {name: np.concatenate([part[name] for part in draws])[order] for name in self.shapes}


def model_average(fits: Mapping[Any, FittedModel], prior: Any) -> Average:
    evidence = log_evidences(fits)
    for name, value in zip(fits, evidence):
        if np.isnan(value):
            raise JaxBayesError(
                f"The model {name!r} has no probability: {why_no_evidence(fits[name])}. Mend that, "
                "or choose between the models by the elpd_loo of jb.compare."
            )
    return Average(fits, probabilities(list(fits), evidence, prior))
