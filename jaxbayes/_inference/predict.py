"""The marginal of each outcome and deterministic site at new inputs, and joint draws."""

from typing import Any

import numpy as np

from jaxbayes._inference import new_groups
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._inference.marginal import Marginal
from jaxbayes._inference.marginals import Marginals, UnknownKey
from jaxbayes._inference.predictor import Predictor, predictive_models_of
from jaxbayes._model.predictions.simulate import simulate
from jaxbayes._numerics.estimate import Estimate
from jaxbayes.errors import DataError, JaxBayesError


class Prediction(Marginals):
    """A mapping from each predicted scalar, such as ``"y[0]"``, to its `Marginal`.

    Its keys show any labels, as ``"u[Paris]"`` does, and it takes positions as well.

    Examples
    --------
    The examples of the methods go on from this one.

    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(flips, heads=None):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(flips, p), obs=heads)
    >>> prediction = jb.fit(coin, {"flips": 100, "heads": 78}).predict({"flips": [1, 5]})
    >>> print(f"{prediction['heads[1]'].pmf(5):.5f}")
    0.28650
    """

    title, kind = "Prediction", "predicted scalar"

    def __init__(self, predictor: Predictor) -> None:
        sites, self.withheld = predictor.predictive.sites, predictor.predictive.withheld
        shapes = {name: x.shape for name, x in sites.items() if not x.hidden}
        super().__init__(shapes, predictor.predictive.labels(shapes))
        self.predictor, self.outcomes = predictor, [x for x in shapes if sites[x].random]

    def _unknown(self, label: Any) -> UnknownKey:
        reason = self.withheld.get(str(label).partition("[")[0])
        return _Withheld(reason) if reason else super()._unknown(label)

    def _marginal(self, label: str) -> Marginal:
        return self.predictor.marginal(label, *self._places[label])

    def _together(self, name: str, members: np.ndarray, q: np.ndarray) -> Estimate:
        return self.predictor.rows(name, members, q)

    def within(self, tol: float) -> "Prediction":
        return Prediction(Predictor(self.predictor.fitted.within(tol), self.predictor.predictive))

    def draw(self, n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        points = self.predictor.fitted.solution.draw(n, rng)
        return simulate(self.predictor.predictive, points, rng, self.shapes)


class _Withheld(DataError, UnknownKey):
    """A site of the model that these inputs do not settle."""


def predict(fitted: FittedModel, data: Any, series: bool) -> Prediction:
    ((_, predictive),) = predictive_models_of(fitted, [data], series)
    prediction = Prediction(Predictor(*new_groups.with_new_groups(fitted, predictive)))
    if not prediction.shapes and predictive.withheld:
        raise DataError(next(iter(predictive.withheld.values())))
    if not prediction.shapes:
        raise JaxBayesError(
            "The model has nothing to predict: it has no observed or deterministic site, and a "
            "factor is not a distribution. Use derive for a function of the parameters."
        )
    return prediction
