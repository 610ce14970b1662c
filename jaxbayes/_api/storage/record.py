"""What a pickled posterior holds: a plain dict, which names nothing private to a release.

Its recipe is the public calls that made the posterior, so any release can solve it again. Beside it
lies the solution itself, as bytes that only the very same code reads.
"""

import hashlib
import io
import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro

from jaxbayes._api.many import Fits, collected
from jaxbayes._api.posterior import Posterior
from jaxbayes._inference.fitted import FittedModel, fit_target
from jaxbayes._model import variants
from jaxbayes._model.parameterisation import scalar_names
from jaxbayes._model.read import read
from jaxbayes._model.tracing.indexed import Indexing
from jaxbayes._model.tracing.levels import Levels
from jaxbayes._solver.requested import Options
from jaxbayes.errors import JaxBayesError

FORMAT = 1
AGREEMENT = 1e-3
"""Nats or sds, beside ten times their errors, within which two releases solved the same model."""

Record = dict[str, Any]


def record_of(fitted: FittedModel) -> Record:
    target, solution = fitted.target, fitted.solution
    source, stream = target.source, io.BytesIO()
    record = {
        "format": FORMAT,
        "model": source.model,
        "data": {name: x for name, x in source.data.items() if name not in source.invented},
        "prior": source.prior,
        "levels": {path: tuple(levels) for path, levels in source.levels},
        "indexed": tuple(source.indexed),
        "labels": dict(source.labels),
        **{name: getattr(fitted.options, name) for name in ("tol", "grid", "seed")},
        "fixed": target.fixed,
        "answers": np.array([solution.log_evidence, *solution.mean]),
        "units": np.array([1.0, *solution.sd]),
        "error": float(solution.error),
    }
    places = {id(x): i for i, x in enumerate(_shared(record))}

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            return places.get(id(thing))

    Pickler(stream).dump(fitted)
    return record | {"code": _code_hash(), "solution": stream.getvalue()}


def _shared(record: Record) -> list[Any]:
    """What the solution refers to and does not copy, so that the caller's pickler handles it."""
    return [record["model"], *record["data"].values()]


@cache
def _code_hash() -> str:
    digest = hashlib.sha1(f"{jax.__version__} {numpyro.__version__} {np.__version__}".encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def restore(record: Record, refit: bool = False) -> Posterior | Fits:
    """What a record stands for. Pickles call this as ``jaxbayes._restore``, in every release."""
    if record["format"] > FORMAT:
        raise JaxBayesError(
            f"This posterior was stored in format {record['format']}, and this release reads up to "
            f"format {FORMAT}. Upgrade jaxbayes."
        )
    if "posteriors" in record:
        return collected(record.get("keys"), record["posteriors"], [])
    if record.get("code") == _code_hash() and not refit:

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return _shared(record)[place]

        return Posterior(Unpickler(io.BytesIO(record["solution"])).load())
    again = _solved_again(record)
    if not (refit or _agrees(record, again)):
        raise JaxBayesError(
            f"The stored posterior had a log evidence of {record['answers'][0]:.6g}, and its model "
            f"now gives {again.solution.log_evidence:.6g}, or other means. Either the model has "
            "changed since it was fitted, or this release corrects its answer. Restore the model, "
            "or take the new answer with jb.load(path, refit=True)."
        )
    return Posterior(again)


restore.__module__, restore.__qualname__ = "jaxbayes", "_restore"


def _solved_again(record: Record) -> FittedModel:
    target = read(record["model"], record["data"], prior=record["prior"])
    levels = tuple((path, Levels(*x)) for path, x in record.get("levels", {}).items())
    source = target.source._replace(levels=levels, labels=tuple(record.get("labels", {}).items()))
    indexed = Indexing(*record.get("indexed", source.indexed))
    target = replace(target, source=source._replace(indexed=indexed))
    given = target.fixed  # a model fixes the observed part of an obs_mask site itself
    fixed: dict[str, Any] = {}
    for site, values in record["fixed"].items():
        new = ~np.isnan(values) & np.isnan(given.get(site, np.nan))
        names = np.array(scalar_names(site, values.shape))[new.ravel()].tolist()
        fixed |= {site: values} if new.all() else dict(zip(names, values[new]))
    options = Options(record["tol"], record["grid"], record.get("seed"))
    return fit_target(variants.conditioned(target, **fixed) if fixed else target, options)


def _agrees(record: Record, again: FittedModel) -> bool:
    stored = record["answers"]
    now = np.array([again.solution.log_evidence, *again.solution.mean])[: len(stored)]
    errors = record["error"] + again.solution.error
    limit = AGREEMENT + (errors if again.solution.draws else 10 * min(errors, 1e-2))
    with np.errstate(invalid="ignore"):
        return len(now) == len(stored) and not (abs(now - stored) > limit * record["units"]).any()
