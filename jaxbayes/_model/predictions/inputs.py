"""Complete the new inputs of a prediction from the fitted data.

Settings and tables carry over. An outcome that is not given is left out, and so is any other column
that went with the fitted rows. Where the model cannot run without such an argument, a placeholder
stands in, and nothing that depends on it may be predicted.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbayes._model.changes.new_levels import later_arguments
from jaxbayes._model.changes.roles import Roles, RowArguments
from jaxbayes._model.target import Target
from jaxbayes._model.tracing.data import Columns, Path, Signature, flatten, hint, with_values
from jaxbayes._model.tracing.sizes import check_rows
from jaxbayes._model.tracing.tracer import ModelTracer
from jaxbayes.errors import DataError


class NewRows(NamedTuple):
    """Rows that take the place of fitted ones."""

    rows: RowArguments
    """With any fitted setting that now has a value for each row among the columns."""
    fitted: int
    length: int | None
    """None is one row that has no axis of its own."""


class Call(NamedTuple):
    """One way to call the model."""

    arguments: dict[str, Any]
    given: frozenset[Path]
    """What the user passed."""
    placeholders: frozenset[str]
    """The arguments that were not given, and hold stand-ins."""
    new_rows: tuple[NewRows, ...]
    levels: Columns
    """Those of the fit, followed by the labels of any new groups."""
    renewed: frozenset[str] = frozenset()
    """The parameters that belong to the fitted rows, and so are drawn afresh."""
    withheld: tuple[tuple[str, str], ...] = ()
    """The deterministic sites that cannot be predicted, each with the reason."""
    starts: tuple[tuple[str, int, int], ...] = ()
    """If the fitted rows are among the arguments: a site, its axis, and its first new row."""

    @property
    def first_new_row(self) -> int:
        return min((start for _, _, start in self.starts), default=0)

    def gives(self, site: str, roles: Roles) -> bool:
        """Whether the user passed the values of an outcome."""
        paths = roles.observed.get(site) or roles.observed.get(f"{site}_observed")
        return paths <= self.given if paths else (site,) in self.given


def names_of(paths: Iterable[Path]) -> str:
    """Arguments as a message names them."""
    return " and ".join(dict.fromkeys(repr(path[-1]) for path in paths))


def _placeholder(fitted: np.ndarray, axis: int, count: int | None) -> np.ndarray:
    """Copies of the first fitted row, which the model is known to accept."""
    check_rows("The new data", (count or 1, *fitted.shape[:axis], *fitted.shape[axis + 1 :]))
    return np.asarray(fitted.take(0 if count is None else np.zeros(count, int), axis))


class PredictionInputs:
    """What is known of a fit's arguments, for any number of new inputs."""

    def __init__(self, target: Target, tracer: ModelTracer) -> None:
        self._later = partial(later_arguments, tracer, target.source, target.program.trace)
        self.signature, self.fitted = Signature(target.model), target.source.data
        self.flat = dict(flatten(self.fitted))
        self.invented = frozenset(target.source.invented)
        self.roles, self.latest = target.roles, dict(target.source.latest)
        self.outcomes = {path[0] for path in self.roles.outcomes if len(path) == 1}

    def _given(self, data: Any) -> tuple[dict[str, Any], Columns]:
        new, unused, levels = self._later(data)
        if unused and not new:
            raise DataError(f"The model takes {list(self.signature.defaults)}. {hint(new, unused)}")
        new = {k: v for k, v in new.items() if v is not None or k not in self.outcomes}
        for path, value in flatten(new):
            numeric = isinstance(value, float | np.ndarray) and path not in self.roles.outcomes
            if numeric and (bad := np.flatnonzero(np.isnan(value))).size:
                row = np.unravel_index(bad[0], np.shape(value) or 1)[0]
                raise DataError(
                    f"The input {path[0]!r} is NaN in row {row}. Fill or drop that row."
                )
        return new, levels

    def _new_rows(self, given: Mapping[Path, Any]) -> Iterator[NewRows]:
        for rows in self.roles.rows:
            columns = {p: axis for p, axis in rows.columns.items() if given.get(p) is not None}
            lengths = [
                given[path].shape[axis]
                for path, axis in columns.items()
                if np.ndim(given[path]) >= self.flat[path].ndim
            ]
            first, axis = next(iter(rows.columns.items()))
            fitted = self.flat[first].shape[axis]
            counts = [given[path] for path in rows.counts if type(given.get(path)) is int]
            if columns or set(counts) - {fitted}:
                # A column of one row is broadcast against the others.
                count = max([*lengths, *counts], default=None)
                widened = {
                    path: 0
                    for path, value in given.items()
                    if isinstance(value, np.ndarray)
                    and value.shape[:1] == (count,)
                    and value.ndim > np.ndim(self.flat.get(path, 0))
                }
                yield NewRows(rows._replace(columns=widened | rows.columns), fitted, count)

    def attempts(self, data: Any) -> Iterator[Call]:
        """Ways to call the model at these inputs, of which the first that runs is to be used."""
        new, levels = self._given(data)
        if self.latest and any(self._new_rows(dict(flatten(new)))):
            new = self.latest | new
        given = dict(flatten(new))
        new_rows, missing = tuple(self._new_rows(given)), self.invented.difference(new)
        filled: dict[Path, Any] = {}
        for rows, _, count in new_rows:
            filled |= dict.fromkeys(rows.counts - given.keys(), count or 1)
            for path, axis in rows.columns.items():
                if path[0] not in new:
                    column = filled.get(path, self.flat[path])
                    filled[path] = _placeholder(column, min(axis, column.ndim - 1), count)
                    missing |= {path[0]}
        call = Call(
            with_values(self.fitted | new, filled), frozenset(given), missing, new_rows, levels
        )
        if absent := dict.fromkeys(self.outcomes - new.keys()):
            arguments = call.arguments | absent
            yield call._replace(arguments=arguments, placeholders=missing.difference(absent))
        yield call
