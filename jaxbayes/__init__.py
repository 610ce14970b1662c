"""Posteriors of small NumPyro models on self-placing grids, with their error and evidence."""

from importlib import import_module
from typing import Any

from jaxbayes import dist
from jaxbayes.errors import (
    AccuracyError,
    DataError,
    GridWarning,
    ImpossibleDataError,
    ImproperPosteriorError,
    JaxBayesError,
    TooManyParametersError,
)
from jaxbayes.fit import fit
from jaxbayes.model.plain import density_model
from jaxbayes.posterior import Posterior
from jaxbayes.queries.marginal import Marginal

__all__ = [
    "AccuracyError",
    "DataError",
    "GridWarning",
    "ImpossibleDataError",
    "ImproperPosteriorError",
    "JaxBayesError",
    "Marginal",
    "Posterior",
    "TooManyParametersError",
    "density_model",
    "dist",
    "fit",
]

_SLOW_MODULES = {
    "conjugate": "jaxbayes.conjugate",
    "likelihood": "jaxbayes.analysis.likelihood",
    "plot": "jaxbayes.plot",
}
"""Public modules that are imported when first used, as they need SciPy's stats or Matplotlib."""


def __getattr__(name: str) -> Any:
    if name in _SLOW_MODULES:
        return import_module(_SLOW_MODULES[name])
    raise AttributeError(f"module 'jaxbayes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SLOW_MODULES])
