"""A mapping from the scalars of some arrays to their marginals, and its table."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes._inference import checks, summary, text
from jaxbayes._inference.marginal import Marginal
from jaxbayes._jax.placement import keeps_devices
from jaxbayes._model.labels import Labels
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes.errors import JaxBayesError

if TYPE_CHECKING:
    import pandas as pd


class UnknownKey(JaxBayesError, KeyError):
    """Also a KeyError, which is what a mapping's ``get`` looks for."""

    __str__ = JaxBayesError.__str__


@keeps_devices
class Marginals(Mapping[str, Marginal]):
    """Its keys show any labels, as ``"u[Paris]"`` does, and it takes positions as well."""

    title, kind = "Marginals", "scalar"
    """What the whole and an element are, in printouts and messages."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], labels: Labels) -> None:
        self.shapes, self.labels = shapes, labels
        self._marginals: dict[str, Marginal] = {}

    @abstractmethod
    def _marginal(self, label: str) -> Marginal: ...

    @abstractmethod
    def draw(self, n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Internal: the same as `sample`, without its checks."""

    @abstractmethod
    def within(self, tol: float) -> "Marginals":
        """Internal: the same scalars, of a fit that is held to a tolerance."""

    def _together(self, name: str, members: np.ndarray, q: np.ndarray) -> Estimate:
        """Summary rows of some elements of one array, with NaN where they need their marginals."""
        return summary.blank(len(members), q)

    @cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        return {
            label: (name, flat)
            for name in self.shapes
            for flat, label in enumerate(self.labels.names(name))
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, label: object) -> bool:
        return isinstance(label, str) and self.labels.shown(label) in self._places

    def __getitem__(self, label: str) -> Marginal:
        # An array of one element answers to both of its names.
        spellings = [label, f"{label}[0]", str(label).removesuffix("[0]")]
        key = next((x for x in spellings if x in self), None)
        if key is None or (key == f"{label}[0]" and f"{label}[1]" in self):
            raise self._unknown(label)
        key = self.labels.shown(key)
        if key not in self._marginals:
            self._marginals[key] = self._marginal(key)
        return self._marginals[key]

    def _unknown(self, label: Any) -> UnknownKey:
        return UnknownKey(*checks.unknown(label, self._places, self.kind).args)

    def rows(self, name: str, q: np.ndarray, most: int | None = None) -> Estimate:
        """Internal: the summary rows of one array, or of its first few elements."""
        labels = self.labels.names(name)[:most]
        parts = [self._together(name, members, q) for members in blocks(len(labels))]
        rows, errors = summary.stacked(parts, q)
        left = np.flatnonzero(np.isnan(rows[:, -1]))
        rows[left], errors[left] = summary.rows((self[labels[row]] for row in left), q)
        return Estimate(rows, errors)

    def summary(self, prob: float = 0.95, *, tol: float | None = None) -> "pd.DataFrame":
        """A table of the scalars.

        Parameters
        ----------
        prob : float
            The mass of the equal-tailed interval.
        tol : float, optional
            As for `Posterior.summary`.

        Returns
        -------
        pandas.DataFrame
            A row for each scalar, with its mean, sd, median and the ends of the interval.
            ``attrs["error"]`` is the largest `Marginal.error` of a row.

        Raises
        ------
        AccuracyError
            If a row cannot be found to the accuracy that the fit was held to.

        Examples
        --------
        >>> prediction.summary()["mean"].round(3).tolist()
        [0.775, 3.873]
        """
        q, tol = summary.levels(prob), checks.tolerance(tol)
        source = self.within(tol) if tol else self
        table = summary.stacked((source.rows(name, q) for name in self.shapes), q)
        return summary.frame(table, list(self), q, tol)

    def sample(self, n: int, *, seed: int | np.random.Generator) -> dict[str, np.ndarray]:
        """Make independent joint draws of all the scalars.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or numpy.random.Generator
            The same integer gives the same draws.

        Returns
        -------
        dict
            For each site, an array ``(n, *shape)``.

        Raises
        ------
        JaxBayesError
            If the model has changed since the fit, or a distribution has no ``sample`` method.

        Examples
        --------
        >>> prediction.sample(1000, seed=0)["heads"].shape
        (1000, 2)
        """
        return self.draw(checks.draws(n, len(self)), checks.generator(seed))

    def _report(self) -> tuple[text.Rows, str]:
        """Printing never raises: what cannot be given is explained under the table."""
        shown = ", ".join(
            f"{name} ({math.prod(shape)})" if shape else name for name, shape in self.shapes.items()
        )
        rows, notes = [text.HEADER], [f"{self.title} of {shown}"]
        most = max(1, text.MOST_PRINTED // len(self.shapes))
        for name in islice(self.shapes, text.MOST_PRINTED):
            try:
                table = self.rows(name, summary.levels(0.95), most).value
            except JaxBayesError as refusal:
                notes.append(str(refusal))
            else:
                rows += [[x, *text.cells(row)] for x, row in zip(self.labels.names(name), table)]
        return rows, "\n".join([*text.more(len(self) - len(rows) + 1), *dict.fromkeys(notes)])

    def __repr__(self) -> str:
        return text.plain(*self._report())

    def _repr_html_(self) -> str:
        return text.html(*self._report())
