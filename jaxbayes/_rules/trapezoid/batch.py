"""The quantiles of the parameters of many problems, from their trapezoid grids together."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from functools import partial

import numpy as np

from jaxbayes._core.density import Density
from jaxbayes._rules.trapezoid import slices
from jaxbayes._rules.trapezoid.grid import joined
from jaxbayes._rules.trapezoid.rule import TrapezoidRule
from jaxbayes._solution.solution import Solution

COMMON = 8
"""A group for a rarer shape would cost more than evaluating all those of one size afresh."""


def parameter_quantiles(
    batch: Density, solutions: Mapping[int, Solution], q: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Those problems of a batch that can share the work, with their tables (parameters, len(q))."""
    groups: dict[Hashable, dict[int, TrapezoidRule]] = {}
    suited = {i: s.rule for i, s in solutions.items() if isinstance(s.rule, TrapezoidRule)}
    counts = Counter(rule.grid.shape for rule in suited.values())
    for problem, rule in suited.items():
        common = counts[rule.grid.shape] >= COMMON
        key = rule.grid.shape if common else rule.grid.logs.size.bit_length()
        groups.setdefault(key, {})[problem] = rule
    for members in groups.values():
        problems, rules = np.array(list(members)), list(members.values())
        grids = joined([rule.grid for rule in rules])._replace(which=problems)
        aim, scalars = min(rule.goal for rule in rules), range(len(rules[0].integral.mean))
        families = (partial(_parameter, batch, problems, scalar) for scalar in scalars)
        tables = np.stack([slices.quantiles(batch, grids, f, q, aim) for f in families], axis=1)
        complete = ~np.isnan(tables).any(axis=(1, 2))
        yield from zip(problems[complete].tolist(), tables[complete])


def _parameter(
    batch: Density, problems: np.ndarray, scalar: int, points: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    return batch.values(points, problems[rows])[scalar]
