"""Compile a kernel for a tile of points, and run it over any number of them.

Every call of compiled code goes through `Runner`. A kernel has a small tile, for searches, and a
large one that is compiled only for a call long enough to repay it. The choice depends on the call
alone, so the same call always gives the same numbers.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from jaxbayes.kernel.graph import Node
from jaxbayes.kernel.lower import emit, leaf_reader
from jaxbayes.kernel.program import Staged
from jaxbayes.kernel.special import spread

_CALL_NS = 15_000
"""The overhead of one call of compiled code."""
_SMALL_NS, _LARGE_NS = 25_000, 2_000_000
"""The work in a small and in a large tile."""
_REPAYS_NS = 10_000_000
"""A call that would take longer than this in small tiles gets large ones."""
_TILE_ELEMENTS = 1 << 21
"""The most elements in any one array of a tile, which bounds memory."""
_LINE = 16
"""The points of one problem that go together in a small tile of a batch."""


@lru_cache(maxsize=128)
def _compile(output: Node, specs: tuple[Any, ...], device: Any) -> Any:
    def tile(points: Any, scalars: Any, *arrays: Any) -> Any:
        return spread(emit(output, leaf_reader(points, scalars, arrays)), points.shape[1:])

    sharding = jax.sharding.SingleDeviceSharding(device)
    structs = (jax.ShapeDtypeStruct(*spec, sharding=sharding) for spec in specs)
    return jax.jit(tile).lower(*structs).compile()


def _power_of_two(limit: float, least: int, most: int) -> int:
    return 1 << (int(min(max(limit, least), most)).bit_length() - 1)


def _padded(staged: Staged) -> list[np.ndarray]:
    """The arguments of a kernel, with each table padded to its capacity by rows of weight zero."""
    arrays = []
    for array, rows in zip(staged.arrays, staged.capacities):
        if rows:
            table, array = array, np.zeros((len(array), rows, *array.shape[2:]))
            array[:, : table.shape[1]] = table
        arrays.append(array)
    return [staged.scalars, *arrays]


class Runner:
    """Evaluates a staged kernel on a device."""

    def __init__(self, staged: Staged, device: Any = None) -> None:
        self.staged = staged
        self.device = device or jax.config.jax_default_device or jax.local_devices()[0]
        if isinstance(self.device, str):
            self.device = jax.local_devices(backend=self.device)[0]
        kernel = staged.kernel
        # Tiles are sized from the shapes alone, so that new data compile nothing.
        cost = 1 + kernel.cost
        cost += sum(each * staged.capacities[i] for i, (_, each) in kernel.tables.items())
        room = max(1, _TILE_ELEMENTS // kernel.widest)
        boost = 1 if self.device.platform == "cpu" else 64
        least = min(room, 32 if kernel.cost < _SMALL_NS else 8)
        self._small = _power_of_two(boost * _SMALL_NS / cost, least, min(room, 512 * boost))
        room *= min(boost, 8)
        self._large = _power_of_two(
            boost * _LARGE_NS / cost, min(room, 256), min(room, 16384 * boost)
        )
        self._point_ns = staged.cost + _CALL_NS / self._small
        self._executables: dict[tuple[int, ...], Any] = {}

    @cached_property
    def _arguments(self) -> list[Any]:
        """The data of a single problem. What is large, or bound for an accelerator, moves once."""
        on_host = self.device.platform == "cpu"
        return [
            a if on_host and a.size < 4096 else jax.device_put(a, self.device)
            for a in _padded(self.staged)
        ]

    def with_scalars(self, scalars: np.ndarray) -> "Runner":
        """The same kernel and arrays, which stay where they are, with other scalars."""
        other = Runner(replace(self.staged, scalars=scalars), self.device)
        if scalars.shape[1] == 1:
            other._arguments = [scalars, *self._arguments[1:]]
        return other

    def _run(self, points: np.ndarray, arguments: list[Any]) -> Any:
        if points.shape not in self._executables:
            specs = tuple((a.shape, a.dtype) for a in (points, *arguments))
            self._executables[points.shape] = _compile(
                self.staged.kernel.output, specs, self.device
            )
        return self._executables[points.shape](points, *arguments)

    def _tile(self, points: int) -> int:
        large = points * self._point_ns > _REPAYS_NS and points >= self._large
        return self._large if large else self._small

    def __call__(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        """Map points ``(d, b, n)`` of the problems `which` to ``(b, n)``; for one, any shape."""
        if not points[0].size:
            return np.empty(points.shape[1:])
        with jax.enable_x64(True):
            if self.staged.scalars.shape[1] == 1:
                return self._single(points.reshape(len(points), -1)).reshape(points.shape[1:])
            return self._batch(points, np.arange(points.shape[1]) if which is None else which)

    def _single(self, points: np.ndarray) -> np.ndarray:
        count = points.shape[1]
        size = self._tile(count)
        results = []
        for start in range(0, count, size):
            part = points[:, start : start + size]
            tile = np.empty((len(points), 1, size))
            tile[:, 0, : part.shape[1]], tile[:, 0, part.shape[1] :] = part, part[:, :1]
            results.append(self._run(tile, self._arguments))
        return np.concatenate([np.asarray(result)[0] for result in results])[:count]

    def _batch(self, points: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Cut each problem's points into lines, and send each line with its problem's data."""
        d, problems, count = points.shape
        size = self._tile(problems * count)
        line = min(size, _LINE)
        each = -(-count // line)
        lines = np.pad(points, ((0, 0), (0, 0), (0, each * line - count)), "edge").reshape(
            d, -1, line
        )
        owners, step = np.repeat(which, each), size // line
        out = np.empty((len(owners), line))
        for start in range(0, len(owners), step):
            chosen = np.minimum(np.arange(start, start + step), len(owners) - 1)
            result = self._run(lines[:, chosen], _padded(self.staged.select(owners[chosen])))
            out[start : start + step] = np.asarray(result)[: len(owners) - start]
        return out.reshape(problems, -1)[:, :count]
