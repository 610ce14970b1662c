"""Many data sets at once.

Those of one structure share a trace, a kernel and any derivatives. With up to 12 parameters, they
go through the solver as one batch. With more, each is fitted just as it would be alone.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from jaxbayes._api.posterior import Posterior
from jaxbayes._core.limits import FEW, MOST_PARAMETERS
from jaxbayes._inference import checks, summary, text
from jaxbayes._inference.arrays import site_rows
from jaxbayes._inference.fitted import FittedModel, fit_target
from jaxbayes._jax.placement import keeps_devices
from jaxbayes._model.target import Stack, Target
from jaxbayes._model.tracing import frames
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._search.global_search import SEARCH_COST
from jaxbayes._solution.solution import Solution
from jaxbayes._solver.methods import parameter_quantiles
from jaxbayes._solver.problems import Tick
from jaxbayes._solver.requested import Options
from jaxbayes._solver.solve import solve_each
from jaxbayes.errors import JaxBayesError

if TYPE_CHECKING:
    import pandas as pd

BATCH = 1024
"""Data sets that are solved together: enough to spread the overheads, in little memory."""
WIDE_BATCH = 12, 64
"""The fewest and the most of them, past a few parameters. Such a batch gains only in the search,
so fewer would not repay the compiling of its kernels."""

Result = Posterior | JaxBayesError


class _Batch(NamedTuple):
    density: Stack
    keys: list[Any]


@keeps_devices
class Fits:
    """What the results of ``jb.fit_many`` have in common. A key is a position, unless given."""

    def __init__(self, results: dict[Any, Result], batches: list[_Batch]) -> None:
        self._results, self._batches = results, batches

    def __reduce__(self) -> tuple[Any, ...]:
        from jaxbayes._api.storage.record import FORMAT, restore

        keys = list(self._results) if isinstance(self, Mapping) else None
        results = list(self._results.values())
        return restore, ({"format": FORMAT, "posteriors": results, "keys": keys},)

    @property
    def errors(self) -> dict[Any, JaxBayesError]:
        """The error of each data set that could not be fitted, by its key."""
        return {k: x for k, x in self._results.items() if isinstance(x, JaxBayesError)}

    @property
    def fitted(self) -> dict[Any, Posterior]:
        """The posterior of each data set that could be fitted, by its key."""
        return {k: x for k, x in self._results.items() if isinstance(x, Posterior)}

    def __len__(self) -> int:
        return len(self._results)

    def _posterior(self, key: Any) -> Posterior:
        if isinstance(result := self._results[key], JaxBayesError):
            raise result
        return result

    def summary(
        self, prob: float = 0.95, *, sites: Iterable[str] | None = None, tol: float | None = None
    ) -> "pd.DataFrame":
        """Tabulate the marginals of every data set.

        Parameters
        ----------
        prob, sites, tol : optional
            As for `Posterior.summary`.

        Returns
        -------
        DataFrame
            Indexed by ``dataset`` and ``name``. A data set that could not be fitted has ``nan``.

        Raises
        ------
        JaxBayesError
            As for `Posterior.summary`, with the key of the data set.

        Examples
        --------
        >>> posts.summary().xs("p", level="name")["mean"].round(4).tolist()
        [0.3, 0.8]
        """
        import pandas as pd

        q, tol, fitted = summary.levels(prob), checks.tolerance(tol), self.fitted
        sites = None if sites is None else checks.names(sites)
        tables: dict[Any, tuple[list[str], Estimate]] = {}
        for batch in self._batches if q[0] > 0 and sites is None and not tol else ():
            tables.update(_together(batch, fitted, q))
        for key, post in fitted.items():
            try:
                tables[key] = tables.get(key) or site_rows(post.fitted_model.within(tol), sites, q)
            except JaxBayesError as refusal:
                raise _named(key, refusal) from None
        usual = next((tables[key][0] for key in fitted), [])
        blank = usual, summary.blank(len(usual), q)
        parts = [tables.get(key, blank) for key in self._results]
        keys = [key for key, (names, _) in zip(self._results, parts) for _ in names]
        index = pd.MultiIndex.from_arrays(
            [pd.Index(keys, tupleize_cols=False), [x for names, _ in parts for x in names]],
            names=["dataset", "name"],
        )
        return summary.frame(summary.stacked((rows for _, rows in parts), q), index, q, tol)

    def _report(self) -> tuple[text.Rows, str]:
        fitted, failed = self.fitted, list(self.errors)
        scalars = ((key, x) for key, post in fitted.items() for x in post.fitted_model.shown_names)
        rows = [
            [f"{key}: {name}", *fitted[key][name].table_cells()]
            for key, name in islice(scalars, text.MOST_PRINTED)
        ]
        footer = f"Posteriors of {len(self):,} data sets"
        footer += f", but for {failed[: checks.MOST_LISTED]}" * bool(failed)
        rest = sum(len(post.names) for post in fitted.values()) - len(rows)
        return [text.HEADER, *rows], "\n".join([*text.more(rest), footer])

    def __repr__(self) -> str:
        return text.plain(*self._report())

    def _repr_html_(self) -> str:
        return text.html(*self._report())


class Posteriors(Fits, Sequence[Posterior]):
    """A `Posterior` for each of a sequence of data sets, in order.

    Indexing a data set that could not be fitted raises its error.

    Examples
    --------
    The example of ``summary`` goes on from this one.

    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(flips, heads=None):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(flips, p), obs=heads)
    >>> posts = jb.fit_many(coin, [{"flips": 8, "heads": k} for k in (2, 7)])
    >>> print(f"{posts[1]['p'].mean():.4f}", posts.errors)
    0.8000 {}
    """

    @overload
    def __getitem__(self, index: int) -> Posterior: ...
    @overload
    def __getitem__(self, index: slice) -> list[Posterior]: ...
    def __getitem__(self, index: int | slice) -> Posterior | list[Posterior]:
        chosen = range(len(self))[index]
        return [self[i] for i in chosen] if isinstance(chosen, range) else self._posterior(chosen)


class KeyedPosteriors(Fits, Mapping[Any, Posterior]):
    """A `Posterior` for each key of a mapping or a ``groupby``.

    It is a mapping, and otherwise like `Posteriors`, with keys in the place of positions.

    Examples
    --------
    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(flips, heads=None):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(flips, p), obs=heads)
    >>> tosses = {"old": {"flips": 8, "heads": 2}, "new": {"flips": 8, "heads": 7}}
    >>> print(f"{jb.fit_many(coin, tosses)['new']['p'].mean():.4f}")
    0.8000
    """

    def __getitem__(self, key: Any) -> Posterior:
        return self._posterior(key)

    def __contains__(self, key: object) -> bool:
        return key in self._results

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)


def collected(
    keys: list[Any] | None, results: list[Result], batches: list[_Batch]
) -> Posteriors | KeyedPosteriors:
    if keys is None:
        return Posteriors(dict(enumerate(results)), batches)
    return KeyedPosteriors(dict(zip(keys, results)), batches)


def keyed(datasets: Any) -> tuple[list[Any] | None, Iterable[Any]]:
    """The keys of a user's data sets, if they have any, and the data sets themselves."""
    if type(datasets).__name__.endswith("GroupBy") and isinstance(datasets, Iterable):
        groups = {k[0] if type(k) is tuple and len(k) == 1 else k: rows for k, rows in datasets}
        if not type(datasets).__module__.startswith("pandas"):  # Polars shuffles its groups
            with contextlib.suppress(TypeError):
                groups = {key: groups[key] for key in sorted(groups)}
        datasets = groups
    if isinstance(datasets, Mapping):
        tables = (isinstance(x, Mapping) or frames.is_table(x) for x in datasets.values())
        if not datasets or any(tables):
            return list(datasets), list(datasets.values())
    elif isinstance(datasets, Iterable) and not (
        isinstance(datasets, str) or frames.is_table(datasets)
    ):
        return None, datasets
    raise JaxBayesError(
        "datasets must be a sequence of data sets, a mapping from keys to data sets, or "
        f"frame.groupby(column), but this {type(datasets).__name__} holds none."
    )


def _named(key: Any, refusal: JaxBayesError) -> JaxBayesError:
    return type(refusal)(f"Data set {key!r}: {refusal}")


@ignore_fp_errors
def _together(
    batch: _Batch, fitted: dict[Any, Posterior], q: np.ndarray
) -> dict[Any, tuple[list[str], Estimate]]:
    """The names and summaries that the problems of a batch can work out together, by key."""
    fits = {i: fitted[key].fitted_model for i, key in enumerate(batch.keys) if key in fitted}
    solutions = {i: fit.solution for i, fit in fits.items()}
    return {
        batch.keys[i]: (
            fits[i].shown_names,
            Estimate(
                np.column_stack([solutions[i].mean, solutions[i].sd, table]),
                np.full(len(table), solutions[i].quantile_error),
            ),
        )
        for i, table in parameter_quantiles(batch.density, solutions, q)
    }


def solve_many(
    keys: list[Any] | None,
    targets: list[Target | JaxBayesError],
    options: Options,
    tick: Tick | None,
) -> Posteriors | KeyedPosteriors:
    results: dict[Any, Any] = dict(zip(keys or range(len(targets)), targets))
    batches = list(_batches(results)) if options.seed is None else []
    for density, members in batches:
        for key, solution in zip(members, solve_each(density, tol=options.tol, tick=tick)):
            if isinstance(solution, Solution):  # with its own target, it does not need the batch
                target = results[key]
                results[key] = Posterior(
                    FittedModel(target, solution.with_density(target), options)
                )
    for key, result in results.items():
        try:
            if isinstance(result, JaxBayesError):
                raise result
            if isinstance(result, Target):
                results[key] = Posterior(fit_target(result, options, tick))
        except JaxBayesError as refusal:
            results[key] = _named(key, refusal)
    return collected(keys, list(results.values()), batches)


def _batches(targets: dict[Any, Any]) -> Iterator[_Batch]:
    groups: dict[Hashable, list[Any]] = {}
    for key, target in targets.items():
        if isinstance(target, Target) and _suits_batch(target):
            groups.setdefault(target.staged.structure, []).append(key)
    for group in groups.values():
        count = len(group)
        fewest, most = (2, BATCH) if len(targets[group[0]].axes) <= FEW else WIDE_BATCH
        for part in np.array_split(np.arange(count), -(-count // most)) if count >= fewest else ():
            keys = [group[i] for i in part]
            yield _Batch(Stack([targets[key] for key in keys]), keys)


def _suits_batch(target: Target) -> bool:
    """A costly density is searched sooner alone, on a subsample of its rows."""
    d = len(target.axes)
    return d <= FEW or (d <= MOST_PARAMETERS and target.cost <= SEARCH_COST)
