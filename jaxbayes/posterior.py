"""What a user holds: a target and its grid, with each question passed on to where it is answered."""

from functools import partial
from typing import Any

from jaxbayes.grid.rule import Grid
from jaxbayes.model.target import Target
from jaxbayes.queries import text
from jaxbayes.queries.marginal import Marginal

MOST_PRINTED = 20
"""A printout shows this many scalars. ``summary`` has them all."""


class Posterior:
    """The posterior of a model on its grid, as ``jb.fit`` returns it. It never changes.

    Index it by name, as in ``post["alpha"]`` or ``post["beta[0]"]``, for the `Marginal` of a latent
    or deterministic site.
    """

    __slots__ = ("_grid", "_marginals", "_target", "_tol")
    _target: Target
    _grid: Grid
    _tol: float | None
    _marginals: dict[str, Marginal]

    def __init__(self, target: Target, grid: Grid, tol: float | None = None) -> None:
        for name, value in ("_target", target), ("_grid", grid), ("_tol", tol), ("_marginals", {}):
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Posterior cannot be changed. Use update, condition or a new fit.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Posterior, (self._target, self._grid, self._tol)

    @property
    def names(self) -> list[str]:
        """The names of the scalar parameters."""
        return list(self._target.names)

    @property
    def log_evidence(self) -> float:
        """The log of the marginal likelihood, with every constant kept."""
        return float(self._grid.log_evidence)

    @property
    def error(self) -> float:
        """The worst numerical error of the log evidence in nats, and of each mean and sd in sds."""
        return float(self._grid.error)

    @property
    def evaluations(self) -> int:
        """How many times the fit evaluated the density."""
        return int(self._grid.evaluations)

    def __getitem__(self, name: str) -> Marginal:
        if name not in self._marginals:
            target, grid = self._target, self._grid
            if name in target.names:
                row = target.names.index(name)
                found = Marginal(name, partial(grid.marginal, row), (grid.mean[row], grid.sd[row]))
            else:
                function = target.scalar(name)
                found = Marginal(name, partial(grid.law, function, discrete=function.discrete))
            self._marginals[name] = found
        return self._marginals[name]

    def _report(self) -> tuple[text.Rows, str]:
        names = self._target.names
        rows = [[name, *self[name]._cells()] for name in names[:MOST_PRINTED]]
        footer = (
            f"log evidence {self.log_evidence:.6f}, numerical error {self.error:.0e}, "
            f"{self.evaluations:,} evaluations"
        )
        if len(names) > MOST_PRINTED:
            footer = f"... and {len(names) - MOST_PRINTED:,} more in summary()\n{footer}"
        return [["", "mean", "sd", "2.5%", "50%", "97.5%"], *rows], footer

    def __repr__(self) -> str:
        return text.plain(*self._report())

    def _repr_html_(self) -> str:
        return text.html(*self._report())
