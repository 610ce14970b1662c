"""The progress bar of a long call. The rules report to it without knowing which call they serve."""

import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from jaxbayes.errors import JaxBayesError

QUIET_SECONDS = 1.0
"""How long a call runs before it shows a progress bar of its own accord."""
_CURRENT: ContextVar["Progress | None"] = ContextVar("progress", default=None)


class Progress:
    """The bar is made only when due, as that takes longer than some fits.

    Entering it gives what counts evaluations. One that is not ``counted`` shows the time alone.
    """

    def __init__(self, wanted: bool | None, label: str = "Fitting", counted: bool = True) -> None:
        if wanted is not None and not isinstance(wanted, bool):
            raise JaxBayesError(f"progress must be True, False or None, not {wanted!r}.")
        self.wanted, self.label, self.counted = wanted, label, counted
        self.count, self.note, self.thread = 0, "", threading.get_ident()
        self.due = perf_counter() + (0 if wanted else QUIET_SECONDS)
        self.bar: Any = None

    def __enter__(self) -> Callable[[int], None] | None:
        self._token = _CURRENT.set(self)
        return None if self.wanted is False else self.tick

    def tick(self, evaluations: int) -> None:
        self.count += evaluations
        if self.bar is None and self.wanted is not False and perf_counter() >= self.due:
            from tqdm import tqdm

            # tqdm's None means only on a terminal, which a notebook's stream is not.
            disable = False if self.wanted or "ipykernel" in sys.modules else None
            form = None if self.counted else "{desc}: {elapsed}{postfix}"
            options = {"unit": " evaluations", "unit_scale": True, "leave": False, "miniters": 0}
            self.bar = tqdm(
                desc=self.label, initial=self.count, disable=disable, bar_format=form, **options
            )
        elif self.bar is not None:
            self.bar.set_postfix_str(self.note, refresh=False)
            self.bar.update(evaluations)

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
        if self.bar is not None:
            self.bar.close()


def current() -> Progress | None:
    return _CURRENT.get()


def report(error: float | None = None) -> None:
    """Say that the work goes on, and what error its latest integral has reached."""
    if (progress := current()) and progress.thread == threading.get_ident():
        if error is not None:
            progress.note = f"error {error:.0e}"
        progress.tick(0)
