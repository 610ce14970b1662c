"""Complete the new inputs of a prediction from the fitted data.

Scalars and tables carry over. The outcomes are left out, and so is any other column that went with
the fitted rows. Where the model cannot run without such an argument, a placeholder stands in, and
nothing that depends on it may be predicted.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbayes.errors import DataError
from jaxbayes.kernel.graph import node as graph
from jaxbayes.kernel.graph.ops import REDUCTIONS
from jaxbayes.model.changes.update import looks_ahead
from jaxbayes.model.reading.data import Signature, hint
from jaxbayes.model.reading.trace import flatten
from jaxbayes.model.target import Target


class Call(NamedTuple):
    """One way to call the model."""

    arguments: dict[str, Any]
    placeholders: frozenset[str]
    rows: dict[int, int | None]
    """The new number of rows, by the fitted number. None is one row that has no axis of its own."""


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, np.ndarray) and value.ndim else None


def _placeholder(fitted: np.ndarray, count: int | None) -> np.ndarray:
    """Copies of the first fitted row, which the model is known to accept."""
    return np.resize(fitted[:1], fitted.shape[1:] if count is None else (count, *fitted.shape[1:]))


def _arguments(nodes: Any) -> set[str]:
    return {path[0] for path in graph.leaves(nodes, "input")}


class Completer:
    """What is known of a fit's arguments, for any number of new inputs."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.signature, self.fitted = Signature(target.model), target.source.data
        self.invented = frozenset(target.source.invented)
        self.terms = [term for term in target.plan.reading.terms if term.likelihood]
        observed = [term for term in self.terms if term.kind == "observed"]
        self.outcomes = _arguments(term.value for term in observed)
        self.outcomes |= {term.name for term in observed} & self.fitted.keys()
        self.lengths = {term.log_prob.shape[0] for term in self.terms if term.log_prob.ndim}
        self.lengths |= {term.value.shape[0] for term in observed if term.value.ndim}
        self.pooled = self._pooled()

    def _pooled(self) -> set[str]:
        """The columns through which one row's outcome depends on the other rows, as by a mean."""
        found = set()
        for term in self.terms:
            rows = term.log_prob.shape[:1]
            for x in graph.walk([term.log_prob]) if rows > (1,) else ():
                if x.op in REDUCTIONS and not x.varies and 0 in x.params:
                    found |= _arguments([x]) if x.args[0].shape[:1] == rows else set()
        return found

    def _pools(self, name: str) -> bool:
        """A column that the model reads as plain numbers leaves no trail, so it is tested."""
        found, column = self.target.plan.reading, self.fitted[name]
        if _length(column) not in self.lengths - {0, 1} or (name,) in found.inputs:
            return name in self.pooled
        if (key := ("pools", name)) not in found.derived:
            target = self.target
            found.derived[key] = looks_ahead(target.source, target.plan, target.inputs, name)
        return found.derived[key]

    def _given(self, data: Any) -> dict[str, Any]:
        new, unused = self.signature.arguments(data)
        if unused and not new:
            raise DataError(f"The model takes {list(self.signature.defaults)}. {hint(new, unused)}")
        new = {k: v for k, v in new.items() if v is not None or k not in self.outcomes}
        for (name, *_), value in flatten(new):
            if isinstance(value, float | np.ndarray) and name not in self.outcomes:
                if (bad := np.flatnonzero(np.isnan(value))).size:
                    row = np.unravel_index(bad[0], np.shape(value) or 1)[0]
                    raise DataError(
                        f"The input {name!r} is NaN in row {row}. Fill or drop that row."
                    )
                if not np.array_equal(value, self.fitted.get(name, value)) and self._pools(name):
                    raise DataError(
                        f"The model pools {name!r} over its rows, as by centring on its own mean, "
                        "so new rows would change what the parameters mean. Compute that value "
                        "outside the model, and pass it as an argument."
                    )
        return new

    def attempts(self, data: Any) -> Iterator[Call]:
        """Ways to call the model at these inputs, of which the first that runs is to be used."""
        new, rows = self._given(data), dict[int, int | None]()
        for name, value in new.items():
            before = _length(self.fitted.get(name))
            if before is not None and before in self.lengths:
                wrapped = np.ndim(value) >= self.fitted[name].ndim
                rows.setdefault(before, _length(value) if wrapped else None)
        arguments, missing = self.fitted | new, self.invented.difference(new)
        for name, value in self.fitted.items():
            if name not in new and (before := _length(value)) is not None and before in rows:
                arguments[name] = _placeholder(value, rows[before])
                missing |= {name}
        absent = dict.fromkeys(self.outcomes - new.keys())
        sizes = {k: rows[v] or 1 for k, v in self.fitted.items() if type(v) is int and v in rows}
        sizes = {name: size for name, size in sizes.items() if name not in new}
        for resized in ({}, sizes) if sizes else ({},):
            if absent:
                yield Call(arguments | resized | absent, missing.difference(absent), rows)
            yield Call(arguments | resized, missing, rows)
