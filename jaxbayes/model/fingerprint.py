"""A key for everything that a model can reach, so that an unchanged one need not be traced again.

The key covers code, defaults, closures, the globals that the code names, and the contents of
containers and arrays. Numerical libraries are trusted not to change. Anything else, or any hint of
input, randomness or reflection, gives no key, and the model is traced afresh.
"""

import builtins
import dis
import functools
import hashlib
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

_LIBRARIES = frozenset(
    "builtins jax jaxlib numpyro numpy scipy math operator _operator functools itertools".split()
)
_IMPURE = frozenset(
    """random rvs stats load loadtxt genfromtxt fromfile memmap io open input eval exec compile
    globals locals vars getattr setattr __import__ __dict__ __globals__ config next""".split()
)
_ATOMS = (type(None), bool, int, str, bytes, range, types.EllipsisType)
_MAX_OBJECTS = 2000
"""Past this many objects a trace is as quick."""


class _Unknown(Exception):
    """The model reaches something whose changes cannot be seen."""


def fingerprint(*things: Any) -> Hashable | None:
    """Equal keys mean equal behaviour. None means that nothing can be promised."""
    try:
        return _describe(things, (), {})
    except (_Unknown, RecursionError):
        return None


def _is_library(module: Any) -> bool:
    return isinstance(module, str) and (
        module.partition(".")[0] in _LIBRARIES or module in ("jaxbayes", "jaxbayes.dist")
    )


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...] | None:
    """The globals and attributes that code names, or None if it may do something unseen."""
    names = set(code.co_names)
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and not _is_library(instruction.argval):
            return None
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (more := _names(inner)) is None:
                return None
            names.update(more)
    return None if names & _IMPURE else tuple(sorted(names))


def _is_published(thing: Any) -> bool:
    """Whether this is a library's own function or class, and not one made around a user's."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__name__", None)
    if not (_is_library(module) and isinstance(name, str)):
        return False
    return vars(sys.modules.get(str(module), builtins)).get(name) is thing


def _describe(thing: Any, names: tuple[str, ...], seen: dict[Any, Any]) -> Hashable:
    kind = type(thing)
    if kind in _ATOMS:
        return kind, thing
    if kind in (float, complex) or isinstance(thing, np.generic):
        return kind, repr(thing)
    visit = (id(thing), names if isinstance(thing, types.ModuleType | dict | list | tuple) else ())
    if visit in seen:
        return "again", seen[visit][0]
    seen[visit] = len(seen), thing  # holding the object keeps its id from being reused
    if len(seen) > _MAX_OBJECTS:
        raise _Unknown

    def each(items: Any, inner: tuple[str, ...] = names) -> Hashable:
        return tuple(_describe(item, inner, seen) for item in items)

    if kind in (tuple, list):
        return kind, each(thing)
    if kind is dict:
        return kind, each(thing), each(thing.values())
    if kind is np.ndarray or (
        isinstance(thing, jax.Array) and not isinstance(thing, jax.core.Tracer)
    ):
        if not isinstance(thing.dtype, np.dtype) or thing.dtype.hasobject:
            raise _Unknown
        return kind, thing.dtype, thing.shape, hashlib.sha1(np.ascontiguousarray(thing)).digest()
    if kind is types.ModuleType:
        if _is_library(thing.__name__):
            if _IMPURE.intersection(thing.__name__.split(".")):
                raise _Unknown
            return thing
        # The user's own module counts only through functions and values that the code names.
        if thing.__name__.partition(".")[0] in sys.stdlib_module_names or "__getattr__" in vars(
            thing
        ):
            raise _Unknown
        return thing, each(vars(thing).get(name) for name in names)
    if isinstance(thing, np.ufunc | np.dtype) or _is_published(thing):
        if _IMPURE.intersection(
            [*str(getattr(thing, "__module__", "")).split("."), getattr(thing, "__name__", "")]
        ):
            raise _Unknown
        return thing
    if kind is functools.partial:
        return kind, each((thing.func, thing.args, thing.keywords))
    if kind is types.FunctionType:
        return _function(thing, each)
    if kind.__module__.startswith(
        ("numpyro.distributions.", "jaxbayes.dist", "jaxbayes.model.plain")
    ):
        return kind, each([vars(thing)])
    raise _Unknown


def _function(function: types.FunctionType, each: Any) -> Hashable:
    code, scope = function.__code__, function.__globals__
    own = str(scope.get("__name__")).startswith("jaxbayes.model.") or _is_library(
        scope.get("__name__")
    )
    names = () if own else _names(code)
    if names is None:
        raise _Unknown
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise _Unknown from None
    attributes = {k: v for k, v in vars(function).items() if k != "__signature__"}
    reached = (function.__defaults__, function.__kwdefaults__, attributes, *cells)
    used = tuple(name for name in names if name in scope)
    return code, used, each((*reached, *(scope[name] for name in used)), names)
