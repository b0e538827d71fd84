"""Compiles a program for chunks that fit a memory budget, and runs one chunk on each device."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbound.core.jaxprs import as_function, largest_array_bytes
from jaxbound.sweeps.axes import Axis
from jaxbound.sweeps.keys import axis_bits, cell_key, seed_bits
from jaxbound.sweeps.lanes import count_lanes, in_order
from jaxbound.sweeps.programs import Place, Program

# A guess at working memory, as a multiple of the largest array. XLA's own figure leaves out the
# scratch space of fused library calls, so it widens a vmap only until that array fills the budget.
LIVE_ARRAYS = 8
NARROW = 256  # A vmap of fewer cells is slowed by its own overhead.

# Cells as flat indices into the grid, and each output for those cells.
Batch = tuple[np.ndarray, dict[str, np.ndarray]]


class Runner:
    """Computes the cells of one grid on a mesh of devices."""

    def __init__(
        self, axes: list[Axis], replicates: int, seed: list[int], mesh: Mesh, memory: int | None
    ) -> None:
        self.shape = (*map(len, axes), replicates)
        self.mesh, self.memory = mesh, memory
        self.seed = seed_bits(seed)[0]
        self.bits = [axis_bits(seed, axis) for axis in axes]
        self.numbers = [axis.numbers for axis in axes]

    def run(self, program: Program, place: Place, done: np.ndarray) -> Iterator[Batch]:
        """Yields the cells at `place` that are not `done`, a chunk for each device at a time."""
        index = tuple(slice(None) if position is None else position for position in place)
        finished = done.reshape(self.shape)[index].ravel()
        if finished.all():
            return
        free = tuple(i for i, position in enumerate(place) if position is None)
        step, width, lanes = _compile(program, self.shape, free, self.mesh, self.memory)
        # Chunks start where they would in an uninterrupted run, so that they round alike.
        starts = np.arange(0, finished.size, width, dtype=np.uint32)
        starts = starts[~np.logical_and.reduceat(finished, starts)]
        tables = jax.tree.map(lambda x: self._put(x, PartitionSpec()), self._tables(place))

        def launch(first: int) -> Callable[[], Batch]:
            mine = starts[first : first + self.mesh.size]
            padded = self._put(np.resize(mine, self.mesh.size), PartitionSpec("cells"))
            count = (len(mine) - 1) * width + min(width, finished.size - int(mine[-1]))
            arrays = step(padded, *tables)

            def fetch() -> Batch:
                cells, *outputs = (np.asarray(array)[:count] for array in arrays)
                return cells, dict(zip(program.names, outputs, strict=True))

            return fetch

        yield from in_order(launch, range(0, len(starts), self.mesh.size), lanes)

    def _tables(self, place: Place) -> tuple[Any, ...]:
        """What the static values add to a cell's index and key, then the traced axes' tables."""
        offset = np.ravel_multi_index((*(position or 0 for position in place), 0), self.shape)
        fixed = [bits[p] for bits, p in zip(self.bits, place, strict=True) if p is not None]
        free = [i for i, position in enumerate(place) if position is None]
        return (
            np.uint32(offset),
            functools.reduce(np.bitwise_xor, fixed, self.seed),
            [self.bits[i] for i in free],
            [self.numbers[i] for i in free],
        )

    def _put(self, array: Any, spec: PartitionSpec) -> jax.Array:
        sharding = NamedSharding(self.mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


@functools.lru_cache(maxsize=128)
def _compile(
    program: Program, shape: tuple[int, ...], free: tuple[int, ...], mesh: Mesh, memory: int | None
) -> tuple[Any, int, int]:
    """The compiled step, the cells that it gives each device, and how many may run at once."""
    count = shape[-1] * math.prod(shape[i] for i in free)
    if mesh.devices.flat[0].platform == "cpu":
        # At least eight chunks, so that one to eight devices run the very same code.
        budget, widest = memory or 2**25, min(2**16, -(-count // max(8, mesh.size)))
    else:
        budget, widest = memory or 2**31, min(2**20, -(-count // mesh.size))

    output_bytes = 4 + sum(a.size * a.dtype.itemsize for a in program.traced.out_avals)

    def build(limit: int) -> tuple[Any, int, int]:
        vmaps = -(-count // min(max(limit, 1), widest))
        width = -(-count // vmaps)  # Even widths waste the least on padding.
        # Many narrow vmaps would be mostly dispatch, so a chunk loops over several.
        loops = min(16, vmaps // max(16, mesh.size), budget // (8 * width * output_bytes)) or 1
        step, arguments = sharded_step(program, shape, free, mesh, loops, width)
        return step.lower(*arguments).compile(), loops, width

    batch = [jax.ShapeDtypeStruct((widest, *a.shape), a.dtype) for a in program.traced.in_avals]
    largest = largest_array_bytes(jax.make_jaxpr(jax.vmap(as_function(program.traced)))(*batch))
    step, loops, width = build(int(budget * widest / max(LIVE_ARRAYS * largest, 1)))
    fused_away = 2 * _bytes_used(step) * widest < largest * width
    if fused_away and width < NARROW and count > 1024 * width:  # Long enough to compile again.
        step, loops, width = build(min(int(budget * widest / largest), NARROW))
    if (used := _bytes_used(step)) > budget and width > 1:
        step, loops, width = build(int(0.8 * width * budget / used))
    # A lone cell may be of any size, so it runs alone.
    return step, loops * width, count_lanes(step, mesh, budget) if width > 1 else 1


def _bytes_used(step: Any) -> int:
    usage = step.memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes


def sharded_step(
    program: Program,
    shape: tuple[int, ...],
    free: tuple[int, ...],
    mesh: Mesh,
    loops: int,
    width: int,
) -> tuple[Any, tuple[Any, ...]]:
    """The jitted function that runs `loops` vmaps of `width` cells a device, and its arguments."""
    sizes = [*(shape[i] for i in free), shape[-1]]
    strides = [*(math.prod(shape[i + 1 :]) for i in free), 1]

    def cell(number: Any, offset: Any, bits: Any, tables: Any, numbers: Any) -> list[Any]:
        positions = [number // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]
        index = offset + sum(p * stride for p, stride in zip(positions, strides, strict=True))
        *positions, replicate = positions
        for table, position in zip(tables, positions, strict=True):
            bits ^= table[position]
        values = [axis[position] for axis, position in zip(numbers, positions, strict=True)]
        return [index, *as_function(program.traced)(cell_key(bits, replicate), *values)]

    def chunk(start: jax.Array, *shared: Any) -> list[Any]:
        # Padding repeats the last cell, so the function meets no value from outside the grid.
        numbers = jnp.minimum(
            start + jnp.arange(loops * width, dtype=np.uint32), math.prod(sizes) - 1
        )
        return jax.lax.map(lambda number: cell(number, *shared), numbers, batch_size=width)

    split, whole = PartitionSpec("cells"), PartitionSpec()
    specs = (split, whole, whole, whole, whole)
    step = jax.jit(
        jax.shard_map(chunk, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False),
        in_shardings=tuple(NamedSharding(mesh, spec) for spec in specs),
        out_shardings=NamedSharding(mesh, whole if mesh.is_multi_process else split),
    )
    array, traced = jax.ShapeDtypeStruct, zip(free, program.traced.in_avals[1:], strict=True)
    return step, (
        array((mesh.size,), np.uint32),
        array((), np.uint32),
        array((2,), np.uint32),
        [array((shape[i], 2), np.uint32) for i in free],
        [array((shape[i], *value.shape), value.dtype) for i, value in traced],
    )
