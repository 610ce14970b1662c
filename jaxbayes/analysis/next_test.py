"""The expected information gain of experiments that have not been run.

The gain is the entropy of the outcome, less its mean entropy given the parameters of interest. Both
are sums over cells of the outcome. For all the parameters, each term is a mean over the posterior.
For some of them, the others are first summed out along the inner axes of a nested rule.
"""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes.analysis.cells import Cells, cut, entropy, joined
from jaxbayes.analysis.nesting import nested_rules
from jaxbayes.errors import AccuracyError, JaxBayesError
from jaxbayes.grid.laws import quietly
from jaxbayes.model.outcomes import forecasts
from jaxbayes.queries.derived import blocks
from jaxbayes.queries.predict import Predictor
from jaxbayes.queries.solved import Solved

if TYPE_CHECKING:
    import pandas as pd

FEW_CELLS, MOST_CELLS = 256, 2**16
"""Joint outcomes beyond a few are summed on a nested rule, which holds little in memory."""
FIRST_STEP, FIRST_REACH, ROUNDS = 0.5, 5.0, 6
"""Of the cells of a continuous outcome, in stretched sds. A round narrows or extends them."""
GOAL = 5.0
"""The error of a gain that is aimed for, in nats, as a multiple of the fit's aim."""
VALUES_AT_ONCE = 2**20


@quietly
def next_test(solved: Solved, candidates: Any, about: str | Iterable[str] | None) -> "pd.DataFrame":
    import pandas as pd

    index = None
    if isinstance(candidates, pd.DataFrame):
        index, candidates = candidates.index, [candidates.iloc[[i]] for i in range(len(candidates))]
    listed = isinstance(candidates, Iterable) and not isinstance(candidates, Mapping | str)
    if not listed or not (candidates := list(candidates)):
        raise JaxBayesError(
            'Give a sequence of one or more candidate inputs, such as [{"x": [1.0]}, {"x": [2.0]}].'
        )
    outer = (
        None if about is None else _axes_of(solved, [about] if isinstance(about, str) else about)
    )
    result = np.empty((len(candidates), 2))
    for positions, forecast in forecasts(solved.target, candidates):
        result[positions] = _gains(Predictor(solved, forecast), outer)
    solved.accept(result[:, 1].max() / (GOAL if solved.tol else 1), "The information gain")
    return pd.DataFrame(result.clip(0), index=index, columns=["information_gain", "error"])


def _axes_of(solved: Solved, names: Iterable[str]) -> np.ndarray | None:
    """Which axes carry these parameters, or None if all do."""
    target, names = solved.target, list(names)
    outer, layout = np.zeros(len(target.axes), bool), target.plan.layout
    ends = [*(block.start for block in layout.blocks), len(outer)]
    spans = {block.site: range(*ends[i : i + 2]) for i, block in enumerate(layout.blocks)}
    for name in names:
        site, element = target.locate(name)
        own = [i for i in spans.get(site, ()) if element is None or target.axes[i].name == name]
        if not own:
            raise JaxBayesError(
                f"about must name parameters, from {list(target.names)}, not {name!r}."
            )
        outer[own] = True
    if not names:
        raise JaxBayesError(f"about must name at least one of {list(target.names)}, or be None.")
    points = solved.bulk
    moved = target.values(np.where(outer[:, None], points, points[:, ::-1])) != target.values(
        points
    )
    for name in np.array(target.names)[moved.any(axis=1)].tolist():
        if name in names or target.locate(name)[0] in names:
            raise JaxBayesError(
                f"The bounds of {name!r} depend on another parameter. Name that too."
            )
    return None if outer.all() else outer


def _gains(predictor: Predictor, outer: np.ndarray | None) -> np.ndarray:
    """The gain and its error for each problem of a forecast, on ever better cells."""
    solved, forecast = predictor.solved, predictor.forecast
    fitted, problems = solved.target.plan.reading.latents, np.arange(forecast.problems)
    elements = []
    for name, outcome in forecast.sites.items():
        if outcome.random and name not in fitted:
            site = predictor.mixtures(name)
            if site is None or "joined" in site.aspects:
                raise JaxBayesError(
                    "next_test needs outcomes that are independent given the parameters, but those "
                    f"of {name!r} depend on each other, on another outcome or on a new effect."
                )
            for some in blocks(outcome.value.size * len(problems)):
                predictor.check(name, site, some)
            size = outcome.value.size
            elements += [(name, site, size * problems + i) for i in range(size)]
    if not elements:
        raise JaxBayesError(
            "The model observes nothing at these inputs, so there is no test to rate."
        )

    result, step, reach = np.full((len(problems), 2), np.inf), FIRST_STEP, FIRST_REACH
    for _ in range(ROUNDS):
        found = [
            cut(site, members[problems], step, reach, MOST_CELLS) for _, site, members in elements
        ]
        cells = [each for each in found if each]
        if len(cells) < len(found) or math.prod(len(each.values) for each in cells) > MOST_CELLS:
            break
        widths = joined([each.widths for each in cells])
        if outer is None and (len(cells) == 1 or len(widths) <= FEW_CELLS):
            masses, within, blur, error = _about_all(predictor, elements[0][0], cells)
        else:
            masses, within, blur, error = _about_some(solved, cells, outer)
        coarse, short = _shortfall(cells, masses, widths)
        coarse += blur
        result[problems] = np.column_stack(
            [entropy(masses, widths) - within, error + coarse + short]
        )
        again = coarse + short > np.maximum(GOAL * solved.aim, error / 3)
        if not again.any() or all(each.site.discrete for each in cells):
            break
        reach += 3 * (short[again].max() > solved.aim)
        step /= 1 + (coarse[again].max() > solved.aim)
        problems = problems[again]
    if np.isinf(result).any():
        raise AccuracyError(
            f"A candidate has {len(elements)} outcomes, with over {MOST_CELLS:,} joint values. "
            "Rate fewer rows at a time, or observe their total, as with a Binomial."
        )
    return result


def _shortfall(cells: list[Cells], masses: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The errors of an entropy from cells that are too wide, and from cells that stop too soon."""
    terms = entropy(masses[None], widths[None]) - masses * entropy(masses, widths)
    terms = terms.reshape(*(len(each.values) for each in cells), -1)
    coarse, short = 3 * np.abs(masses.sum(axis=0) - 1), np.zeros(masses.shape[1])
    for axis, each in enumerate(cells):
        if not each.site.discrete:
            along = (
                np.moveaxis(terms, axis, 0)
                .reshape(len(each.values), -1, masses.shape[1])
                .sum(axis=1)
            )
            # The shortest wave is the error at twice the step, and halving the step squares it.
            coarse += ((-1.0) ** np.arange(len(along)) @ along) ** 2
            short += 3 * np.abs(along[[0, -1]]).sum(axis=0)
    return np.array([coarse, short])


def _about_all(predictor: Predictor, name: str, cells: list[Cells]) -> tuple[np.ndarray, ...]:
    """The cells' predictive masses, the mean entropy given every parameter, and two errors.

    The first is that of cells too wide for the outcome's own noise, and the second the rule's.
    """
    solved, (first, *rest) = predictor.solved, cells
    count, size = len(first.members), math.prod(len(each.values) for each in cells)
    narrow = predictor.is_narrow(first.site, first.members) & (
        not rest and "entropy" in first.site.aspects
    )
    masses, (within, blur, error) = np.empty((size, count)), np.zeros((3, count))
    summed = [not each.site.discrete and "entropy" not in each.site.aspects for each in cells]
    wide, sharp = np.flatnonzero(~narrow), np.flatnonzero(narrow)

    def columns(points: np.ndarray, some: np.ndarray) -> np.ndarray:
        own = [each.take(wide[some]) for each in cells]
        parts = [each.masses(points) for each in own]
        given = sum(each.entropy(points, part) for each, part in zip(own, parts))
        lost = [(part.sum(axis=0) - 1) ** 2 for part, used in zip(parts, summed) if used]
        return np.concatenate([joined(parts), [given, *lost]])

    value, errors = solved.means(columns, len(wide), 1.0, each=size + 1 + sum(summed))
    masses[:, wide], within[wide], error[wide] = value[:size], value[size], errors.max(axis=0)
    blur[wide] = 3 * np.sqrt(np.abs(value[size + 1 :]).sum(axis=0))
    within[sharp], error[sharp] = solved.means(
        lambda points, some: first.take(sharp[some]).entropy(points), len(sharp), 1.0
    )
    for i in sharp:
        law = predictor.law(name, int(first.members[i]))
        masses[:, i], error[i] = law.density(first.values[:, i]) * first.widths[:, i], law.error
    return masses, within, blur, error


def _about_some(
    solved: Solved, cells: list[Cells], outer: np.ndarray | None
) -> tuple[np.ndarray, ...]:
    """The same given only some parameters, on finer and finer rules until two agree."""
    count, widths = len(cells[0].members), joined([each.widths for each in cells])
    masses, (within, blur) = np.zeros(widths.shape), np.zeros((2, count))
    (gain, error), open_ = np.full((2, count), np.inf), np.arange(count)
    for points, weights, missed in nested_rules(solved, outer):
        shares = weights.sum(axis=1)
        masses[:, open_], within[open_], blur[open_] = 0, 0, 0
        for i in open_:
            own = [each.take(np.array([i])) for each in cells]
            for some in blocks(
                len(shares), max(1, VALUES_AT_ONCE // (len(widths) * weights.shape[1]))
            ):
                flat = points[:, some].reshape(len(points), 1, -1)
                joint = joined([each.masses(flat) for each in own]).reshape(
                    -1, *weights[some].shape
                )
                lines = np.vecdot(joint, weights[some])
                masses[:, i] += lines.sum(axis=1)
                within[i] += entropy(lines / shares[some], widths[:, i, None]) @ shares[some]
                blur[i] += 3 * np.abs(lines.sum(axis=0) - shares[some]).sum()
        now = entropy(masses, widths) - within
        error[open_], gain = np.abs(now - gain)[open_] + missed, now
        open_ = np.flatnonzero(error > np.maximum(GOAL * solved.aim, blur))
        if not len(open_):
            break
    return masses, within, blur, error
