"""Keep all that follows from a fit on the devices that it was given.

Kernels are told their devices. Whatever else JAX runs, such as a solver within a prediction or a
chain of `cross_check`, goes to the default device. So each public call makes that the fit's first.
It also gets a progress bar, unless the fit had ``progress=False``.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property, wraps
from types import FunctionType
from typing import Any, Protocol, TypeVar, cast

import jax

from jaxbayes._core import progress

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class HasFirst(Protocol):
    first: Any


_OWN = "_devices"
"""The attribute in which an object has its devices, or None."""
_QUIET = "_quiet"
"""That in which it has whether its fit was to show no progress."""
_SPECIAL = ("__getitem__", "__repr__", "_repr_html_")
_IN_USE: ContextVar[HasFirst | None] = ContextVar("devices", default=None)


@contextmanager
def using(devices: HasFirst) -> Iterator[None]:
    token = _IN_USE.set(devices)
    try:
        with jax.default_device(devices.first):
            yield
    finally:
        _IN_USE.reset(token)


def on_own_devices(function: F) -> F:
    """Call it `using` the devices of its first argument, or of the first item of that."""

    @wraps(function)
    def placed(*args: Any, **options: Any) -> Any:
        owner = args[0] if args else next(iter(options.values()), None)
        if isinstance(owner, dict | list | tuple):
            owner = next(iter(owner.values() if isinstance(owner, dict) else owner), None)
        wanted = False if getattr(owner, _QUIET, None) is True else None
        with nullcontext() if progress.current() else progress.Progress(wanted, "Working", False):
            if not hasattr(devices := getattr(owner, _OWN, None), "first"):
                return function(*args, **options)
            with using(cast(HasFirst, devices)):
                return function(*args, **options)

    return cast(F, placed)


def keeps_devices(cls: type[T]) -> type[T]:
    """Run its public members `on_own_devices`. Unless the class says what those are, they are the
    ones that were in use when the instance was made."""
    construct = cls.__init__

    @wraps(construct)
    def remember(self: Any, *args: Any, **options: Any) -> None:
        if devices := _IN_USE.get():
            vars(self)[_OWN] = devices
        if (bar := progress.current()) and bar.wanted is False:
            vars(self)[_QUIET] = True
        construct(self, *args, **options)

    if not hasattr(cls, _OWN):
        cls.__init__ = remember  # type: ignore[method-assign]
    for name, member in list(vars(cls).items()):
        if not name.startswith("_") or name in _SPECIAL:
            if isinstance(member, cached_property):
                member.func = on_own_devices(member.func)
            elif isinstance(member, property) and member.fget:
                setattr(cls, name, member.getter(on_own_devices(member.fget)))
            elif isinstance(member, FunctionType):
                setattr(cls, name, on_own_devices(member))
    return cls
