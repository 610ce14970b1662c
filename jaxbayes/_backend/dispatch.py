"""Compile a kernel for a tile of points, and run it over any number of them.

Every call of compiled code goes through `Runner`. A kernel has a small tile, for searches, and a
large one that is compiled only for a call long enough to repay it. From three axes on, every fit
would need both, so it has one of a medium size instead, and a costly kernel loops over a stack of
those within one call. On an accelerator it has a few sizes, of which a call takes the quickest. The
choice depends on the call alone, so the same call always gives the same numbers. The constants here
change times, not answers.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxbayes._backend.devices import AXIS, Devices, place, sharding
from jaxbayes._backend.lower import Emitter
from jaxbayes._backend.program import Staged
from jaxbayes._core import progress
from jaxbayes._core.limits import FEW
from jaxbayes._ir.node import Node, walk
from jaxbayes._ir.special import broadcast_to
from jaxbayes._ir.tables import padded
from jaxbayes._jax.compiler import COMPILING, compile_function, default_device
from jaxbayes._numerics.arrays import even_size
from jaxbayes._numerics.blas import single_blas_thread

_CALL_NS = 15_000
"""The overhead of one call of compiled code."""
_SMALL_NS, _MEDIUM_NS, _LARGE_NS = 50_000, 800_000, 2_000_000
"""The work in each tile."""
_SMALL_POINTS, _MEDIUM_POINTS, _LARGE_POINTS = (32, 512), (128, 4096), (512, 8192)
"""The fewest points of each tile, which fill the vector units, and the most, which fit a cache."""
_STACK, _STACKED_NS = 16, 1000
"""The most medium tiles in one call, and the cost of a point from which a fit repays the time that
their loop takes to compile."""
_BESIDE_ROWS = 0.2
"""Work outside the row sums with a smaller share of the cost does not repay being vectorised."""
_REPAYS_NS = 10_000_000
"""A call that would take longer than this in small tiles gets large ones."""
_THREAD_NS, _SHARED_NS = 100_000, 1_000_000
"""A tile, or an entire call, with less work than this is not worth handing to other threads."""
_TASK_NS = 10_000_000
"""The work that a thread is handed at once."""
_TILE_ELEMENTS = 1 << 20
"""The most elements in any one array of a tile, which bounds memory."""
_LINE, _LONG_LINE = 16, 64
"""In a batch, a *line* is some points of one problem. Its length in a small and a large tile."""
_FEW_TILES = 4
"""A call on a batch that needs more small tiles than this gets large ones."""
_ACCELERATOR_SCALE = 64
"""A guess at how many times quicker an accelerator is than one core."""
_ACCELERATOR_POINTS = (1 << 6, 1 << 10, 1 << 14, 1 << 18)
"""The sizes of its tiles. They are far apart, as each is compiled."""
_LAUNCH_NS, _TRANSFER_NS = 100_000, 4.0
"""Guesses at what it takes to send it a tile and fetch the result, and each of its points."""
_ACCELERATOR_ELEMENTS = 16 * _TILE_ELEMENTS
_RESIDENT_ELEMENTS = 4096
"""On a CPU, a smaller array is passed with each call more quickly than it is placed."""
_TILES_AHEAD = 4
"""The tiles that wait for each thread or accelerator, which bounds the memory of their results."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Tiles run on threads of their own, so XLA sharing out each step would only add waits.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_parallel_codegen_split_count": CORES,
}

Started = TypeVar("Started")
Tile = Callable[..., Any]
"""Traces a tile: ``(kernel's output, is a CPU, *coordinates, scalars, *arrays)`` to an array."""
Job = tuple[Any, ...]
"""A tile's arrays of coordinates, then the problem of each of its lines, or None for just one."""


def _tile(vectorised: bool, output: Node, on_host: bool, points: Any, *data: Any) -> Any:
    return broadcast_to(
        Emitter(points, data[0], data[1:], vectorised, on_host)(output), points.shape[1:]
    )


_small_tile, _large_tile = partial(_tile, False), partial(_tile, True)


@cache
def _stacked(tile: Tile) -> Tile:
    """A loop over the first ``count`` of a stack of tiles. The others cost nothing."""

    def tiles(output: Node, on_host: bool, stack: Any, count: Any, *data: Any) -> Any:
        def step(i: Any, results: Any) -> Any:
            points = lax.dynamic_index_in_dim(stack, i, 0, False, allow_negative_indices=False)
            result = tile(output, on_host, points, *data)
            return lax.dynamic_update_index_in_dim(
                results, result, i, 0, allow_negative_indices=False
            )

        return lax.fori_loop(0, count, step, lax.full((len(stack), *stack.shape[2:]), 0.0, float))

    return tiles


@lru_cache(maxsize=128)
def _compile(tile: Tile, output: Node, specs: tuple[Any, ...], device: Any) -> Any:
    """Each spec is an argument's shape, type and sharding."""
    function, mesh = partial(tile, output, _is_host(device)), getattr(specs[0][2], "mesh", None)
    if mesh is not None:
        function = _on_each_device(function, mesh, tuple(spec[2].spec for spec in specs))
    structs = (jax.ShapeDtypeStruct(shape, dtype, sharding=on) for shape, dtype, on in specs)
    solves = any(x.op == "opaque" and x.params[0].has_limit for x in walk([output]))
    return compile_function(
        function, *structs, device=device, cpu_options=_CPU_OPTIONS, has_solver=solves
    )


def _on_each_device(function: Callable[..., Any], mesh: Mesh, specs: tuple[Any, ...]) -> Any:
    """A tile on each device, with all the results gathered if other processes need them."""
    gathered = mesh.is_multi_process

    def one(*arguments: Any) -> Any:
        result = function(*(a[0] if len(spec) else a for a, spec in zip(arguments, specs)))
        return jax.lax.all_gather(result, AXIS) if gathered else result[None]

    out = sharding(mesh, not gathered).spec
    return jax.shard_map(one, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(CORES, "jaxbayes kernels")


def _is_host(device: Any) -> bool:
    return bool(device.platform == "cpu")


def _ahead(started: Iterable[Started], lead: int) -> Iterator[Started]:
    """The same items, with this many more drawn before each is given."""
    pending: deque[Started] = deque()
    for item in started:
        pending.append(item)
        if len(pending) > lead:
            yield pending.popleft()
    yield from pending


def _power_of_two(limit: float, least: int, most: int) -> int:
    return 1 << (int(min(max(limit, least), most)).bit_length() - 1)


class Runner:
    """Evaluates a staged kernel on JAX's default device, or on the given ones."""

    def __init__(self, staged: Staged, devices: Devices | None = None) -> None:
        self.staged, self.devices = staged, devices
        self.device = devices.first if devices else default_device()
        self._on_host, self._cost = _is_host(self.device), staged.cost
        self.scale = 1 if self._on_host else _ACCELERATOR_SCALE
        kernel = staged.kernel
        # Tiles are sized from the shapes alone, so that new data compile nothing.
        self._padded_cost = cost = kernel.cost_with(staged.capacities)
        self.most_points = max(
            1, (_TILE_ELEMENTS if self._on_host else _ACCELERATOR_ELEMENTS) // kernel.widest
        )
        # If one point alone is the work of a small tile, padding costs more than vectors save.
        fewer = 1 if kernel.cost < _SMALL_NS else 4
        if kernel.factorises and kernel.cost > _THREAD_NS:
            fewer = _LARGE_POINTS[0]  # LAPACK takes one matrix at a time, which a tile interleaves
        self._small, self._medium, self._large = (
            _power_of_two(work / (1 + cost), max(least // fewer, 1), min(self.most_points, most))
            for work, (least, most) in zip(
                (_SMALL_NS, _MEDIUM_NS, _LARGE_NS), (_SMALL_POINTS, _MEDIUM_POINTS, _LARGE_POINTS)
            )
        )
        self._executables: dict[Any, Any] = {}
        self._resident: dict[Mesh | None, list[Any]] = {}

    @property
    def _mesh(self) -> Mesh | None:
        return self.devices.mesh if self.devices and self.devices.mesh.size > 1 else None

    @property
    def workers(self) -> int:
        """How many tiles run at once. Processes that share devices may differ in their cores."""
        if self._mesh is not None:
            return self._mesh.size
        return CORES if self._on_host else 1

    def _tile_for(self, count: int, is_long: bool, medium: bool = False) -> tuple[Tile, int]:
        """The tile and its size for so many points. A CPU's may be the ``medium`` one, and is
        otherwise the large one if ``is_long``."""
        if self._on_host and medium:
            is_mostly_rows = self.staged.kernel.cost < _BESIDE_ROWS * self._padded_cost
            return _small_tile if is_mostly_rows else _large_tile, self._medium
        if self._on_host:
            return (_large_tile, self._large) if is_long else (_small_tile, self._small)

        def time(size: int) -> float:
            rounds = -(-count // (size * self.workers))
            return rounds * (_LAUNCH_NS + size * (self._padded_cost / self.scale + _TRANSFER_NS))

        sizes = (_power_of_two(size, 1, self.most_points) for size in _ACCELERATOR_POINTS)
        return _large_tile, min(sizes, key=time)

    @cached_property
    def _data(self) -> list[np.ndarray]:
        arrays = zip(self.staged.arrays, self.staged.capacities)
        return [padded(array, rows) if rows else array for array, rows in arrays]

    def _arrays(self, mesh: Mesh | None) -> list[Any]:
        """The arrays that all problems share, which move once and stay, and None for the rest."""

        def moved(a: np.ndarray) -> Any:
            if mesh is not None:
                return place(a, mesh, False)
            is_small = self._on_host and a.size < _RESIDENT_ELEMENTS
            return a if is_small else jax.device_put(a, self.device)

        if mesh not in self._resident:
            with jax.enable_x64(True):
                self._resident[mesh] = [moved(a) if a.shape[-2] == 1 else None for a in self._data]
        return self._resident[mesh]

    def with_scalars(self, scalars: np.ndarray) -> "Runner":
        """The same kernel and arrays, which stay where they are, with other scalars."""
        other = Runner(replace(self.staged, scalars=scalars), self.devices)
        other._data, other._resident = self._data, self._resident
        return other

    def _arguments(
        self, job: Job, mesh: Mesh | None, send: Callable[[np.ndarray], Any]
    ) -> list[Any]:
        """A job's coordinates, then the scalars and arrays. What is not resident is sent."""
        *coordinates, owners = job
        arguments = list(map(send, coordinates))
        scalars = self.staged.scalars
        if owners is None:
            first = scalars if mesh is None else place(scalars, mesh, False)
            return [*arguments, first, *self._arrays(mesh)]
        for argument, array in zip([None, *self._arrays(mesh)], [scalars, *self._data]):
            if argument is None:
                taken = array.take(owners, axis=-2)
                argument = send(taken if mesh is None else np.moveaxis(taken, -3, 0))
            arguments.append(argument)
        return arguments

    def _run(self, tile: Tile, job: Job, mesh: Mesh | None = None) -> Any:
        """Start one tile, or a stack of one for each device of a mesh. Compile it if need be."""
        send = np.asarray if mesh is None else partial(place, mesh=mesh, split=True)
        arguments, key = self._arguments(job, mesh, send), (tile, job[0].shape, job[-2].shape, mesh)
        with jax.enable_x64(True), jax.disable_jit(False):
            if key not in self._executables:
                self._executables[key] = self._compiled(tile, arguments, mesh)
            return self._executables[key](*arguments)

    def _compiled(self, tile: Tile, arguments: list[Any], mesh: Mesh | None) -> Any:
        alone = jax.sharding.make_single_device_sharding(self.device)
        specs = ((a.shape, a.dtype, alone if mesh is None else a.sharding) for a in arguments)
        with COMPILING:
            return _compile(tile, self.staged.kernel.output, tuple(specs), self.device)

    def _is_long(self, count: int) -> bool:
        slow = count * (self._cost + _CALL_NS / self._small) > _REPAYS_NS
        return slow and count >= self.workers * self._large > self._small

    def map(
        self, tile: Tile, job: Callable[[int], Job], items: Sequence[int], points: int
    ) -> Iterator[np.ndarray]:
        """The results of each item's tile of this many points, in order, in parallel if it pays."""

        def result(item: int) -> np.ndarray:
            return np.asarray(self._run(tile, job(item)))

        def results(some: Sequence[int]) -> list[np.ndarray]:
            """All are started before any is read, so that the core never waits for Python."""
            return list(map(np.asarray, [self._run(tile, job(item)) for item in some]))

        work = points * self._cost
        slight = self._on_host and (work < _THREAD_NS or work * len(items) < _SHARED_NS)
        if slight or len(items) < 2 or (self._on_host and self.workers == 1):
            yield from map(result, items)
        elif self._mesh is not None:
            yield from self._sharded(tile, job, items, self._mesh)
        elif not self._on_host:  # it runs the next tiles while the host waits for this one
            started = (self._run(tile, job(item)) for item in items)
            yield from map(np.asarray, _ahead(started, _TILES_AHEAD))
        else:
            self._arrays(None)  # moved here, as threads would each move a copy
            step = even_size(len(items), int(_TASK_NS / work), CORES)
            runs = (items[start : start + step] for start in range(0, len(items), step))
            futures = (_pool(os.getpid()).submit(results, run) for run in runs)
            for future in _ahead(futures, _TILES_AHEAD * CORES):
                yield from future.result()

    def _sharded(
        self, tile: Tile, job: Callable[[int], Job], items: Sequence[int], mesh: Mesh
    ) -> Iterator[np.ndarray]:
        """A round of tiles at a time. In the last round, spare devices repeat a tile."""

        def start(first: int) -> tuple[Any, int]:
            jobs = [job(item) for item in items[first : first + mesh.size]]
            parts = zip(*jobs, *jobs[-1:] * (mesh.size - len(jobs)))
            stacked = tuple(None if part[0] is None else np.stack(part) for part in parts)
            return self._run(tile, stacked, mesh), len(jobs)

        # The next round is started before this one is read, so that the devices never wait.
        for results, used in _ahead(map(start, range(0, len(items), mesh.size)), 1):
            yield from np.asarray(results)[:used]

    def __call__(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        """Map points ``(d, b, n)`` of the problems `which` to ``(b, n)``; for one, any shape."""
        shape = points.shape[1:]
        if 0 in shape:
            return np.empty(shape)
        progress.report()
        with single_blas_thread() if self.staged.kernel.factorises else nullcontext():
            if self.staged.scalars.shape[1] == 1:
                return self._single(points.reshape(len(points), math.prod(shape))).reshape(shape)
            return self._batch(points, np.arange(shape[0]) if which is None else which)

    def _single(self, points: np.ndarray) -> np.ndarray:
        d, count = points.shape
        tile, size = self._tile_for(count, self._is_long(count), d >= FEW)
        if self._on_host and d >= FEW and self._padded_cost > _STACKED_NS:
            return self._in_stacks(points, _stacked(tile), size)

        def job(start: int) -> Job:
            part = points[:, None, start : start + size]
            used = part.shape[2]
            if used < size:
                part, given = np.empty((d, 1, size)), part
                part[..., :used], part[..., used:] = given, given[..., :1]
            return part, None

        starts, out = range(0, count, size), np.empty(count)
        for start, result in zip(starts, self.map(tile, job, starts, size)):
            out[start : start + size] = result[0, : count - start]
        return out

    def _in_stacks(self, points: np.ndarray, tile: Tile, size: int) -> np.ndarray:
        d, count = points.shape
        tiles, workers = -(-count // size), self.workers if count * self._cost > _SHARED_NS else 1
        step = size * even_size(tiles, _STACK, workers)

        def job(start: int) -> Job:
            part, stack = points[:, start : start + step], np.empty((_STACK, d, 1, size))
            whole, rest = divmod(part.shape[1], size)
            stack[:whole, :, 0] = part[:, : whole * size].reshape(d, whole, size).swapaxes(0, 1)
            if rest:
                stack[whole, :, 0, :rest], stack[whole, :, 0, rest:] = part[:, -rest:], part[:, -1:]
            return stack, np.array(whole + bool(rest)), None

        starts, out = range(0, count, step), np.empty(count)
        for start, result in zip(starts, self.map(tile, job, starts, step)):
            out[start : start + step] = result.ravel()[: min(step, count - start)]
        return out

    def _batch(self, points: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Cut each problem's points into lines, and send each line with its problem's data."""
        d, problems, count = points.shape
        # Each tile of a batch gathers its own data, so small ones stop paying much sooner.
        total = problems * max(count, _LINE)
        many = total > _FEW_TILES * self._small and self._large > self._small
        tile, size = self._tile_for(total, many)
        line = min(size, _LONG_LINE if many and 2 * count > _LONG_LINE else _LINE)
        per_problem, step = -(-count // line), size // line
        lines = np.pad(points, ((0, 0), (0, 0), (0, per_problem * line - count)), "edge")
        lines = lines.reshape(d, problems * per_problem, line)
        owners = np.repeat(which, per_problem)

        def job(start: int) -> Job:
            chosen = np.minimum(np.arange(start, start + step), len(owners) - 1)
            return lines.take(chosen, axis=1), owners[chosen]

        starts, out = range(0, len(owners), step), np.empty((len(owners), line))
        for start, result in zip(starts, self.map(tile, job, starts, size)):
            out[start : start + step] = result[: len(owners) - start]
        return out.reshape(problems, -1)[:, :count]
