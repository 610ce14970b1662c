"""A key for everything that a model can reach, so that an unchanged one need not be traced again.

The key covers code, defaults, closures, the globals that the code names, and the contents of
containers, arrays and plain objects. Numerical libraries are trusted not to change. Anything else,
or any hint of input, randomness or reflection, gives no key, and the model is traced afresh.
"""

import dis
import functools
import hashlib
import sys
import types
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

_LIBRARIES = frozenset(
    ("builtins", "jax", "jaxlib", "numpyro", "numpy", "scipy", "math", "operator", "_operator")
)
_OWN = ("jaxbayes", "jaxbayes.dist", "jaxbayes.model.plain")
_IMPURE = frozenset(
    (
        *("random", "rvs", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "io", "config"),
        *("open", "input", "eval", "exec", "globals", "locals", "vars", "getattr", "setattr"),
        *("attrgetter", "methodcaller", "__import__", "__dict__", "__globals__"),
    )
)
_ATOMS = (type(None), bool, int, str, bytes, range, types.EllipsisType)
_WRAPPERS = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_MAX_OBJECTS = 2000
"""Past this many objects a trace is as quick."""


class _Unknown(Exception):
    """The model reaches something whose changes cannot be seen."""


def fingerprint(thing: Any) -> Hashable | None:
    """Equal keys mean equal behaviour. None means that nothing can be promised."""
    try:
        return _Walk().everything(thing)
    except (_Unknown, RecursionError):
        return None


@functools.lru_cache(maxsize=1024)
def _is_library(module: str | None) -> bool:
    parts = str(module).split(".")
    return (parts[0] in _LIBRARIES or module in _OWN) and _IMPURE.isdisjoint(parts)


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
    if not (isinstance(module, str) and isinstance(name, str) and _is_library(module)):
        return False
    return name not in _IMPURE and getattr(sys.modules.get(module), name, None) is thing


class _Walk:
    """One description. A user's module or class counts through the attributes that code names."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}
        self._named: set[str] = set()
        self._spaces: list[tuple[Any, set[str]]] = []

    def everything(self, thing: Any) -> Any:
        found = [self._describe(thing)]
        while todo := [
            (i, name)
            for i, (space, done) in enumerate(self._spaces)
            for name in sorted(self._named.intersection(space) - done)
        ]:
            for i, name in todo:
                self._spaces[i][1].add(name)
                found.append((i, name, self._describe(self._spaces[i][0][name])))
        return tuple(found)

    def _each(self, items: Iterable[Any]) -> Any:
        return tuple(map(self._describe, items))

    def _describe(self, thing: Any) -> Any:
        kind = type(thing)
        if kind in _ATOMS:
            return kind, thing
        if kind in (float, complex) or isinstance(thing, np.generic):
            return kind, repr(thing)
        if id(thing) in self._seen:
            return self._seen[id(thing)][0]
        self._seen[id(thing)] = len(self._seen), thing  # held, so that its id is not reused
        if len(self._seen) > _MAX_OBJECTS or isinstance(thing, jax.core.Tracer):
            raise _Unknown
        if kind in (tuple, list):
            return kind, self._each(thing)
        if kind is dict:
            return kind, self._each(thing), self._each(thing.values())
        if kind is np.ndarray or isinstance(thing, jax.Array):
            if not isinstance(thing.dtype, np.dtype) or thing.dtype.hasobject:
                raise _Unknown
            content = np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
            return kind, thing.dtype, thing.shape, hashlib.sha1(content.data).digest()
        if kind is types.ModuleType:
            return self._module(thing)
        if isinstance(thing, np.ufunc | np.dtype) or _is_published(thing):
            return thing
        if kind in _WRAPPERS:
            return kind, self._each(getattr(thing, name) for name in _WRAPPERS[kind])
        if kind is types.FunctionType:
            return self._function(thing)
        return self._class(thing) if isinstance(thing, type) else self._instance(thing)

    def _module(self, module: types.ModuleType) -> Any:
        if not _is_library(module.__name__):
            if module.__name__.partition(".")[
                0
            ] in sys.stdlib_module_names or "__getattr__" in vars(module):
                raise _Unknown
            self._spaces.append((vars(module), set()))
        return module

    def _function(self, function: types.FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        names = () if _is_library(scope.get("__name__")) else _names(code)
        if names is None:
            raise _Unknown
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:
            raise _Unknown from None
        self._named.update(names)
        used = tuple(name for name in names if name in scope)
        reached = (function.__defaults__, function.__kwdefaults__, vars(function), *cells)
        return code, used, self._each((*reached, *(scope[name] for name in used)))

    def _class(self, kind: type) -> Any:
        """Python calls special methods without naming them, and a library's base class any."""
        own = [base for base in kind.__mro__ if not _is_library(base.__module__)]
        extends = any(base not in (*own, object, tuple) for base in kind.__mro__)
        implicit = []
        for base in own:
            if base.__module__.partition(".")[
                0
            ] in sys.stdlib_module_names or "__getattr__" in vars(base):
                raise _Unknown
            fields = getattr(base, "_fields", ())
            self._spaces.append((vars(base), set(fields)))
            for name, value in vars(base).items():
                if not name.startswith("__"):
                    implicit += [value] * extends
                elif _is_written(value):
                    implicit.append(value)
        return kind, self._each(implicit)

    def _instance(self, thing: Any) -> Any:
        """Only an object whose whole state is its attributes, or the items of a named tuple."""
        kind = type(thing)
        for base in kind.__mro__:
            in_python = ("__dict__" in dir(base) or issubclass(base, tuple)) and not vars(base).get(
                "__slots__"
            )
            in_python = in_python and not isinstance(
                vars(base).get("__new__"), types.BuiltinFunctionType
            )
            trusted = not _is_library(base.__module__) or base.__module__.startswith(
                ("numpyro.", "jaxbayes.")
            )
            if (
                base not in (object, tuple)
                and base.__module__ != "typing"
                and not (in_python and trusted)
            ):
                raise _Unknown
        if not (isinstance(thing, tuple) or hasattr(thing, "__dict__")):
            raise _Unknown
        items = tuple(thing) if isinstance(thing, tuple) else ()
        own = kind if _is_library(kind.__module__) else self._describe(kind)
        return own, self._each((getattr(thing, "__dict__", None), items))


def _is_written(value: Any) -> bool:
    """Whether this is a method from a source file, and not one that a decorator made."""
    if not isinstance(value, types.FunctionType):
        return False
    module = str(value.__globals__.get("__name__")).partition(".")[0]
    generated = "__create_fn__" in value.__code__.co_qualname or module.startswith("namedtuple_")
    return not (generated or module in sys.stdlib_module_names)
