"""Run calls of an executable on every core. Each call leaves Python's lock.

JAX's linear algebra calls SciPy's BLAS, whose own threads would then spin while they wait for each
other, at every step. On a busy machine that all but stops a chain, so BLAS is kept on one thread.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxbayes._numerics.blas import single_blas_thread

LEAST_THREADS = 4
"""Even on fewer cores, so that none is idle while the slowest of four chains ends."""


@single_blas_thread()
def in_parallel(call: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(max(LEAST_THREADS, os.cpu_count() or 1)) as threads:
        return list(threads.map(call, arguments))
