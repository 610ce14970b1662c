"""The rule for hierarchical models: a small grid of one-dimensional integrals."""

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from jaxbayes.grid.grouped.grid import Grouped


def is_grouped(grid: object) -> TypeGuard["Grouped"]:
    """Nothing can be such a grid before its rule is imported, which a small fit is spared."""
    return isinstance(grid, getattr(sys.modules.get(f"{__name__}.grid"), "Grouped", ()))
