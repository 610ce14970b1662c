"""The NumPyro handler that records a model's sites while JAX traces it.

Each latent site is given a new leaf of the graph as its value, so one pass finds the sites and
their densities, in the model's own units, without running anything.
"""

import math
import threading
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from numpyro.distributions.distribution import COERCIONS
from numpyro.primitives import Messenger

from jaxbayes.dist import ScalePrior
from jaxbayes.errors import DataError, JaxBayesError
from jaxbayes.kernel.graph.convert import latent
from jaxbayes.model.densities import supports
from jaxbayes.model.densities.pointwise import describe, pointwise, unvalidated
from jaxbayes.model.reading.data import clean

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """One sample site's part of the density. Its arrays broadcast to its rows, `log_prob`'s shape.

    They are tracers while the model runs, and graph nodes afterwards.
    """

    name: str = field(metadata=_STATIC)
    kind: str = field(metadata=_STATIC)
    """"latent", "observed" or "factor"."""
    family: str = field(metadata=_STATIC)
    likelihood: bool | None = field(metadata=_STATIC)
    """None for a factor, until it is known whether it is computed from data."""
    value: Any
    log_prob: Any
    scale: Any
    mask: Any
    support: Any
    conditions: dict[str, Any]
    """What else must hold in each row that is not masked, by what it requires."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Latent:
    """One parameter. It has either bounds on each element, or a map from a `free` array."""

    discrete: bool = field(metadata=_STATIC)
    exact: bool = field(metadata=_STATIC)
    """Whether the bounds or the map cover no more than the support."""
    proper: bool = field(metadata=_STATIC)
    value: Any
    low: Any = None
    high: Any = None
    typical: Any = None
    free: Any = None
    constrained: Any = None
    log_jacobian: Any = None
    moving: tuple[int, ...] | None = field(default=None, metadata=_STATIC)
    """The flat elements that are not constant, if some are, as in a Cholesky factor."""
    landmarks: Any = ()
    """Arrays of values at which the prior may have a narrow peak."""


@dataclass(frozen=True)
class Site:
    """A named quantity of the model."""

    shape: tuple[int, ...]
    discrete: bool
    role: str
    """"latent", "deterministic" or "observed"."""


class Recorder(Messenger):
    """Collects the terms, parameters and site values of one run of a model."""

    def __init__(self, anchor: Any) -> None:
        super().__init__()
        self._anchor = anchor
        self._scanned: set[str] = set()
        self.terms: list[Term] = []
        self.latents: dict[str, Latent] = {}
        self.sites: dict[str, Site] = {}
        self.values: dict[str, Any] = {}

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        COERCIONS.append(self._construct)
        super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        COERCIONS.remove(self._construct)

    def _construct(self, kind: Any, args: Any, kwargs: Any) -> Any:
        """Make a distribution without checking its arguments, which is done later on the graph.

        NumPyro's own check compiles as it goes, and rejects a NaN in a row that is masked.
        """
        if threading.get_ident() != self._thread or "validate_args" in kwargs:
            return None
        fn = kind.__new__(kind)
        fn._validate_args = False
        fn.__init__(*args, **kwargs)
        if not fn._validate_args:
            del fn._validate_args
        return fn

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True  # handlers that are active around the call of jaxbayes see nothing
        name = msg.get("name")
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise JaxBayesError(
                f"The plate {name!r} subsamples its rows, so the density is random. "
                "Remove subsample_size: jaxbayes uses every row."
            )
        if msg["type"] == "control_flow":
            self._scan(msg)
        if msg["type"] not in ("sample", "deterministic"):
            return
        if name in self.sites or any(term.name == name for term in self.terms):
            raise JaxBayesError(f"The model has two sites named {name!r}. Give each its own name.")
        if msg["type"] == "sample":
            self._sample(msg)
        elif _is_numeric(msg["value"]):
            self._site(msg["name"], jnp.asarray(msg["value"]), "deterministic")

    def _site(self, name: str, value: Any, role: str, discrete: bool = False) -> None:
        self.sites[name] = Site(value.shape, discrete or value.dtype.kind in "biu", role)
        self.values[name] = value

    def _leaf(self, name: str, fn: Any, shape: tuple[int, ...]) -> Any:
        return latent(self._anchor, name, shape, int if _is_discrete(fn) else float)

    def _scan(self, msg: dict[str, Any]) -> None:
        """Find the latent sites inside NumPyro's scan by a dry run, and give them their values."""
        kwargs = msg["kwargs"]
        if "substitute_stack" not in kwargs:
            raise JaxBayesError("numpyro.contrib's cond is not supported. Use jnp.where instead.")
        _, (found, _) = msg["fn"](*msg["args"], **kwargs | {"rng_key": jax.random.PRNGKey(0)})
        values = {
            name: self._leaf(name, site["fn"], jnp.shape(site["value"]))
            for name, site in found.trace.items()
            if site["type"] == "sample" and not site["is_observed"]
        }
        self._scanned.update(values)
        kwargs["substitute_stack"].append(("substitute", values))

    def _sample(self, msg: dict[str, Any]) -> None:
        name, fn = msg["name"], unvalidated(msg["fn"])
        base = supports.unwrapped(fn)
        free = msg["value"] is None or name in self._scanned
        if free:
            shape = msg["kwargs"].get("sample_shape", ()) + fn.shape()
            shape = shape if msg["value"] is None else jnp.shape(msg["value"])
            if isinstance(base, dist.Delta):
                msg["value"] = jnp.broadcast_to(base.v, shape)
                return self._site(name, msg["value"], "deterministic")
            msg["value"] = self._leaf(name, fn, shape)
            self.latents[name] = self._latent(name, fn, msg["value"])
        value = _as_array(name, msg["value"])
        part = pointwise(fn, value)
        kind = "latent" if free else "factor" if isinstance(base, dist.Unit) else "observed"
        if kind == "observed":
            _refuse_crossed_rows(msg, jnp.shape(value), fn)
        if kind != "factor":
            self._site(name, value, kind, _is_discrete(fn))
        scale = 1.0 if msg["scale"] is None else msg["scale"]
        if jnp.ndim(scale):
            scale = jnp.reshape(scale, jnp.shape(scale) + (1,) * part.independent)
        family = f"{type(base).__name__}, whose support is {describe(fn.support)}"
        likelihood = msg["infer"].get("likelihood") if kind == "factor" else msg["is_observed"]
        self.terms.append(
            Term(
                name,
                kind,
                family,
                likelihood,
                value,
                part.log_prob,
                scale,
                part.mask,
                part.support,
                part.arguments,
            )
        )

    def _latent(self, name: str, fn: Any, value: Any) -> Latent:
        base, discrete = supports.unwrapped(fn), _is_discrete(fn)
        root = supports.unwrapped(base.base_dist) if supports.is_plain_transform(base) else base
        proper = not isinstance(root, dist.ImproperUniform | ScalePrior)
        exact = supports.exact_range(fn)
        support = supports.elementwise(fn.support)
        ends = exact or supports.range_of(support)
        if ends is None and discrete:
            ends = supports.Range(
                0.0, jnp.expand_dims(getattr(support, "upper_bound", math.inf), -1)
            )
        if ends is not None:
            typical, landmarks = supports.typical(fn), supports.landmarks(fn)
            return Latent(
                discrete, exact is not None, proper, value, *ends, typical, landmarks=landmarks
            )
        try:
            shape = transforms.biject_to(fn.support).inverse_shape(value.shape)
        except NotImplementedError:
            raise JaxBayesError(
                f"Site {name!r} lies in {describe(support)}, which has no free coordinates. "
                "Write it in terms of real or bounded parameters, such as angles."
            ) from None
        free = latent(self._anchor, (name, "free"), tuple(shape), float)
        constrained, log_jacobian = supports.constrain(fn.support, free)
        whole = not supports.is_plain_transform(base) or _fills_domain(root, base)
        joint = {"free": free, "constrained": constrained, "log_jacobian": log_jacobian}
        return Latent(False, whole, proper, value, moving=_moving(support, value.shape), **joint)


def _fills_domain(root: Any, fn: Any) -> bool:
    """Whether a transformed distribution's base fills the domain of its transforms."""
    domain = fn.transforms[0].domain
    return (
        supports.elementwise(root.support) is supports.elementwise(domain)
        and len(fn.transforms) == 1
    )


def _is_discrete(fn: Any) -> bool:
    return (
        getattr(fn.support, "_is_discrete", None) is not NotImplemented and fn.support.is_discrete
    )


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value)) and len({jnp.shape(jnp.asarray(x)) for x in value}) == 1
    return isinstance(value, int | float | np.number | np.bool_ | np.ndarray | jax.Array)


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, str):
        raise DataError(f"Site {name!r} observes the text {value!r}. Convert it to a number.")
    if not isinstance(value, jax.Array):
        value = jnp.asarray(value if isinstance(value, list | tuple) else clean(name, value))
    return value.astype(int) if value.dtype == bool else value


def _moving(support: Any, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if support.event_dim < 2:
        return None
    row, column = np.indices(shape)[-2:]
    if support is constraints.corr_matrix:
        moving = row != column
    elif "Cholesky" in type(support).__name__:
        moving = (row >= column) & ((row > 0) | (support is not constraints.corr_cholesky))
    else:
        return None
    return tuple(np.flatnonzero(moving).tolist())


def _refuse_crossed_rows(msg: dict[str, Any], value: tuple[int, ...], fn: Any) -> None:
    """An observation that is repeated along an axis as long as its own meets every other row."""
    own = value[: len(value) - fn.event_dim]
    rows = np.broadcast_shapes(own, fn.batch_shape)
    padded = (1,) * (len(rows) - len(own)) + own
    declared = {frame.dim + len(rows) for frame in msg["cond_indep_stack"]}
    crossed = any(mine == 1 < length and length in own for mine, length in zip(padded, rows))
    if crossed and not declared.issuperset(i for i, length in enumerate(rows) if length > 1):
        raise DataError(
            f"Site {msg['name']!r} observes shape {value} under a distribution of shape "
            f"{fn.shape()}. These broadcast to {rows}, which pairs every row with every other. "
            "Give them one shape, for example with ravel()."
        )
