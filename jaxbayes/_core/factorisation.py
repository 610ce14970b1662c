"""The contract between a model with latent structure and the integrators of its effects.

Effects that are coupled given the hyperparameters come as `CoupledTerms`. Those that are
independent scalars come in blocks of groups, as follows.

Given the hyperparameters theta, the log density is a sum over groups, each with one effect x:

    log p(theta, x, y) = shared(theta) + constant + sum over groups j of f_j(x_j, theta).

A *conditional* is f_j as a function of x_j at one theta. Its argument is an offset from an origin,
such as the mean of the effect's prior, so that it keeps its digits however narrow that prior is.
Groups with equal data have the same f_j, and count as one *unique group*.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxbayes._core.coupled import CoupledTerms
from jaxbayes._core.density import Axis, Density


class ConditionalBatch(Protocol):
    """Some conditionals. The methods take offsets (b, n) for those of ``rows``, by default all."""

    @property
    def axis(self) -> Axis: ...

    @property
    def origin(self) -> np.ndarray:
        """The coordinate from which the offsets of each conditional are measured."""

    @property
    def prior_offset(self) -> np.ndarray:
        """Roughly the centre of each effect's prior."""

    @property
    def prior_width(self) -> np.ndarray: ...

    def log_density(self, offsets: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray: ...

    def value(self, offsets: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """The effect in the model's own units."""

    def magnitude(self, offsets: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """The sum of the sizes of the parts of the log density, which sets its rounding error."""


class GroupBlock(Protocol):
    """Unique groups of like size, which one expression evaluates together."""

    @property
    def axis(self) -> Axis: ...

    @property
    def count(self) -> int: ...

    @property
    def cost(self) -> float:
        """Roughly the nanoseconds that one node of one conditional takes."""

    def conditionals(self, theta: np.ndarray, members: np.ndarray) -> ConditionalBatch:
        """The conditionals of the groups ``members`` (b,) at the hyperparameters (d, b).

        Members of shape (m, 1) are each taken at every point, which gives m times b conditionals.
        """


class IndependentGroups(NamedTuple):
    """One term for each group."""

    blocks: tuple[GroupBlock, ...]
    constant: float
    """What the groups add to the log density whatever the parameters are."""
    names: tuple[str, ...]
    """Of each group's effect."""
    unique_index: np.ndarray
    """For each group, its number among the unique groups, which count through the blocks."""
    unobserved: tuple[np.ndarray, ...]
    """The scalars, shared or not, that are in no term but their prior, in sets with like tails."""


@dataclass(frozen=True, eq=False)
class Factorisation:
    """A density, taken apart into the terms without effects and those with them."""

    shared: Density
    """The terms without effects, as a density of the hyperparameters."""
    sites: tuple[str, ...]
    """Those whose elements are the effects."""
    shared_axes: np.ndarray
    effect_axes: np.ndarray
    """Where the hyperparameters and the effects lie among the axes of the joint density."""
    shared_scalars: np.ndarray
    effect_scalars: np.ndarray
    """Likewise among the rows of its values."""
    unbounded: tuple[int, ...]
    """The axes of ``shared`` in any unnormalised prior, or any factor with no upper bound."""
    proper: bool
    """Whether the prior of all the parameters is proper by its form."""
    recipe: tuple[Any, ...]
    """A function and its arguments that make all this again, as a graph cannot be pickled."""
    terms: "IndependentGroups | CoupledTerms"
    """The terms with effects."""

    @property
    def has_independent_effects(self) -> bool:
        return isinstance(self.terms, IndependentGroups)

    @property
    def groups(self) -> IndependentGroups:
        assert isinstance(self.terms, IndependentGroups)
        return self.terms

    @property
    def coupled(self) -> CoupledTerms:
        assert not isinstance(self.terms, IndependentGroups)
        return self.terms

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe
