"""Compile a kernel for a tile of points, and run it over any number of them.

Every call of compiled code goes through `Runner`. A kernel has a small tile, for searches, and a
large one that is compiled only for a call long enough to repay it. The choice depends on the call
alone, so the same call always gives the same numbers.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbayes.kernel.graph import Node, walk
from jaxbayes.kernel.lower import Emitter
from jaxbayes.kernel.program import Staged
from jaxbayes.kernel.special import spread

_CALL_NS = 15_000
"""The overhead of one call of compiled code."""
_SMALL_NS, _LARGE_NS = 50_000, 2_000_000
"""The work in a small and in a large tile."""
_REPAYS_NS = 10_000_000
"""A call that would take longer than this in small tiles gets large ones."""
_THREAD_NS = 100_000
"""Tiles with less work than this are not worth handing to another thread."""
_TILE_ELEMENTS = 1 << 20
"""The most elements in any one array of a tile, which bounds memory."""
_LINE = 16
"""The fewest points of one problem that go together in a tile of a batch."""
_FEW_TILES = 4
"""A call on a batch that needs more small tiles than this gets large ones."""
_ACCELERATOR_SCALE = 64
"""How many times larger a tile is on an accelerator, which needs that many points to be busy."""
_NARROW_ONLY = {"atan", "atan2", "foreign"}
"""With 512-bit vectors, JAX 0.10 gets atan wrong in float64, and a foreign primitive may use it."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

Item = TypeVar("Item")
Result = TypeVar("Result")
Tile = Callable[..., Any]
"""Traces one tile: ``(kernel's output, *arguments)`` to its results."""


def _small_tile(output: Node, points: Any, scalars: Any, *arrays: Any) -> Any:
    return spread(Emitter(points, scalars, arrays, False)(output), points.shape[1:])


def _large_tile(output: Node, points: Any, scalars: Any, *arrays: Any) -> Any:
    return spread(Emitter(points, scalars, arrays, True)(output), points.shape[1:])


def _cpu_options(output: Node) -> dict[str, Any]:
    """Tiles run on threads of their own, so XLA sharing out each step would only add waits."""
    bodies = [x.params[0] for x in walk([output]) if x.op == "rowsum"]
    wide = _NARROW_ONLY.isdisjoint(x.op for x in walk([output, *bodies]))
    return {
        "xla_cpu_prefer_vector_width": 512 if wide else 256,
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    }


@lru_cache(maxsize=128)
def _compile(tile: Tile, output: Node, specs: tuple[Any, ...], device: Any) -> Any:
    sharding = jax.sharding.make_single_device_sharding(device)
    structs = (jax.ShapeDtypeStruct(*spec, sharding=sharding) for spec in specs)
    lowered = jax.jit(lambda *arguments: tile(output, *arguments)).lower(*structs)
    return lowered.compile(_cpu_options(output) if device.platform == "cpu" else None)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(CORES, "jaxbayes")


def power_of_two(limit: float, least: int, most: int) -> int:
    return 1 << (int(min(max(limit, least), most)).bit_length() - 1)


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Zeros that XLA on a CPU can use in place, so that padding is never even touched."""
    size = math.prod(shape)
    room = np.zeros(size + 8)
    start = -room.ctypes.data % 64 // 8
    return room[start : start + size].reshape(shape)


def _padded(staged: Staged) -> list[np.ndarray]:
    """The arguments of a kernel, with each table padded to its capacity by rows of weight zero."""
    arrays = []
    for array, rows in zip(staged.arrays, staged.capacities):
        if rows:
            table, array = array, _aligned_zeros((len(array), rows, *array.shape[2:]))
            array[:, : table.shape[1]] = table
        arrays.append(array)
    return [staged.scalars, *arrays]


class Runner:
    """Evaluates a staged kernel on a device."""

    def __init__(self, staged: Staged, device: Any = None) -> None:
        self.staged = staged
        self.device = device or jax.default_device.value or jax.local_devices()[0]
        if isinstance(self.device, str):
            self.device = jax.local_devices(backend=self.device)[0]
        self._on_host, self._cost = self.device.platform == "cpu", staged.cost
        self.scale = 1 if self._on_host else _ACCELERATOR_SCALE
        kernel = staged.kernel
        # Tiles are sized from the shapes alone, so that new data compile nothing.
        cost = kernel.cost + sum(
            each * staged.capacities[i] for i, (_, each) in kernel.tables.items()
        )
        self.room = max(1, _TILE_ELEMENTS * min(self.scale, 16) // kernel.widest)
        """The most points that a tile may have."""
        least = 32 if kernel.cost < _SMALL_NS else 8
        small, large = (self.scale * work / (1 + cost) for work in (_SMALL_NS, _LARGE_NS))
        self._small = power_of_two(small, least, min(self.room, 512 * self.scale))
        self._large = power_of_two(large, 16 * least, min(self.room, 8192 * self.scale))
        self._executables: dict[Any, Any] = {}

    @cached_property
    def arguments(self) -> list[Any]:
        """The data of a single problem. What is large, or bound for an accelerator, moves once."""
        with jax.enable_x64(True):
            return [
                a if self._on_host and a.size < 4096 else jax.device_put(a, self.device)
                for a in _padded(self.staged)
            ]

    @cached_property
    def _batch_data(self) -> Staged:
        return replace(self.staged, arrays=tuple(_padded(self.staged)[1:]))

    def with_scalars(self, scalars: np.ndarray) -> "Runner":
        """The same kernel and arrays, which stay where they are, with other scalars."""
        other = Runner(replace(self.staged, scalars=scalars), self.device)
        if scalars.shape[1] == 1:
            other.arguments = [scalars, *self.arguments[1:]]
        return other

    def run(self, tile: Tile, *arguments: Any) -> Any:
        """Start one tile, compiling it if need be. The results are still on the device."""
        key = (tile, arguments[0].shape, arguments[1].shape)
        with jax.enable_x64(True):
            if key not in self._executables:
                specs = tuple((a.shape, a.dtype) for a in arguments)
                self._executables[key] = _compile(
                    tile, self.staged.kernel.output, specs, self.device
                )
            return self._executables[key](*arguments)

    def each(
        self, job: Callable[[Item], Result], items: Sequence[Item], points: int
    ) -> Iterator[Result]:
        """A job's results in order, for tiles of this many points, on every core if that pays."""
        if len(items) < 2 or CORES == 1 or (self._on_host and points * self._cost < _THREAD_NS):
            yield from map(job, items)
            return
        if not any(key[1][-1] * key[1][-2] == points for key in self._executables):
            yield job(items[0])  # it compiles, which the others must not also start
            items = items[1:]
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(_pool(os.getpid()).submit(job, item))
            if len(pending) > 4 * CORES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _tile(self, points: int) -> tuple[Tile, int]:
        slow = points * (self._cost + _CALL_NS / self._small) > _REPAYS_NS
        if slow and points >= CORES * self._large > self._small:
            return _large_tile, self._large
        return _small_tile, self._small

    def __call__(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        """Map points ``(d, b, n)`` of the problems `which` to ``(b, n)``; for one, any shape."""
        shape = points.shape[1:]
        if 0 in shape:
            return np.empty(shape)
        if self.staged.scalars.shape[1] == 1:
            return self._single(points.reshape(len(points), math.prod(shape))).reshape(shape)
        return self._batch(points, np.arange(shape[0]) if which is None else which)

    def _single(self, points: np.ndarray) -> np.ndarray:
        d, count = points.shape
        (tile, size), arguments, out = self._tile(count), self.arguments, np.empty(count)

        def job(start: int) -> None:
            part = points[:, None, start : start + size]
            used = part.shape[2]
            if used < size:
                part, given = np.empty((d, 1, size)), part
                part[..., :used], part[..., used:] = given, given[..., :1]
            out[start : start + used] = np.asarray(self.run(tile, part, *arguments))[0, :used]

        deque(self.each(job, range(0, count, size), size), 0)
        return out

    def _batch(self, points: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Cut each problem's points into lines, and send each line with its problem's data."""
        d, problems, count = points.shape
        # Each tile of a batch gathers its own data, so small ones stop paying much sooner.
        many = problems * max(count, _LINE) > _FEW_TILES * self._small and self._large > self._small
        tile, size = (_large_tile, self._large) if many else (_small_tile, self._small)
        line = min(size, _LINE * (4 if tile is _large_tile and count > 2 * _LINE else 1))
        each, step = -(-count // line), size // line
        lines = np.pad(points, ((0, 0), (0, 0), (0, each * line - count)), "edge")
        lines, owners = lines.reshape(d, problems * each, line), np.repeat(which, each)
        out, data = np.empty((len(owners), line)), self._batch_data

        def job(start: int) -> None:
            chosen = np.minimum(np.arange(start, start + step), len(owners) - 1)
            own = data.select(owners[chosen])
            result = self.run(tile, lines.take(chosen, axis=1), own.scalars, *own.arrays)
            out[start : start + step] = np.asarray(result)[: len(owners) - start]

        deque(self.each(job, range(0, len(owners), step), size), 0)
        return out.reshape(problems, -1)[:, :count]
