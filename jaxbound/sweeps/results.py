"""What a sweep is, in plain values, and the arrays that its cells fill."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxbound.core import import_extra
from jaxbound.sweeps.axes import Axis, label_of
from jaxbound.sweeps.programs import Place, Program, describe

REPLICATE = "replicate"
MOST_RESULT_BYTES = 2**38


class Output(NamedTuple):
    """One output of one cell."""

    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """All that tells one sweep from another, and all that is needed to label its results."""

    function: str
    seed: list[int]
    x64: bool
    axes: dict[str, np.ndarray]
    replicates: int
    outputs: dict[str, Output]

    def __post_init__(self) -> None:
        owners = {REPLICATE: "the dimension of replicates"}
        claims = [(name, "an axis") for name in self.axes]
        for name in self.outputs:
            claims.append((name, "an output"))
            claims.extend((dim, f"a dimension of output {name!r}") for dim in self.own_dims(name))
        for name, owner in claims:
            if name in owners:
                raise ValueError(
                    f"{name!r} names both {owners[name]} and {owner}, and a Dataset needs them to "
                    "differ. Rename one."
                )
            owners[name] = owner
        size = self.cells * self.cell_bytes
        if size > MOST_RESULT_BYTES:
            raise ValueError(
                f"The results would take {size / 2**30:,.0f} GiB of memory, and the limit is "
                f"{MOST_RESULT_BYTES // 2**30} GiB. Return summaries from fn, or split the grid."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, then the number of replicates."""
        return (*map(len, self.axes.values()), self.replicates)

    @property
    def cells(self) -> int:
        """The number of calls of the function."""
        return math.prod(self.shape)

    @property
    def cell_bytes(self) -> int:
        """The size of one call's outputs."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.outputs.values())

    def own_dims(self, name: str) -> list[str]:
        """The names of the dimensions that an output has within a cell."""
        return [f"{name}_dim_{i}" for i in range(len(self.outputs[name].shape))]


class Results:
    """Each output with a row for each cell, in C order, and which cells are done."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.done = np.zeros(definition.cells, bool)
        self.values = {
            name: np.zeros((definition.cells, *shape), dtype)
            for name, (shape, dtype) in definition.outputs.items()
        }

    def fill(self, cells: np.ndarray, outputs: dict[str, np.ndarray]) -> np.ndarray:
        """Records the `cells` that are not yet done, and returns those."""
        place = _as_index(cells)
        new = ~self.done[place]
        if not new.all():
            cells, outputs = cells[new], {name: rows[new] for name, rows in outputs.items()}
            place = _as_index(cells)
        for name, rows in outputs.items():
            values = self.values[name]
            if rows.shape[1:] != values.shape[1:]:
                values[place] = np.nan
            values[place, *map(slice, rows.shape[1:])] = rows
        self.done[place] = True
        return cells

    def dataset(self) -> Any:
        """The results with their labels. Cells that are not done are NaN."""
        xarray, definition = import_extra("xarray", "sweeps"), self.definition
        dims = [*definition.axes, REPLICATE]
        variables = {
            name: (
                dims + definition.own_dims(name),
                rows.reshape(definition.shape + rows.shape[1:]),
            )
            for name, rows in self.values.items()
        }
        coords = {name: _coordinate(labels) for name, labels in definition.axes.items()}
        coords[REPLICATE] = np.arange(definition.replicates)
        dataset = xarray.Dataset(variables, coords, {"function": definition.function})
        if self.done.all():
            return dataset
        return dataset.where(xarray.DataArray(self.done.reshape(definition.shape), dims=dims))


def common_outputs(axes: list[Axis], programs: dict[Place, Program]) -> dict[str, Output]:
    """A shape and dtype for each output that holds it at every static value."""
    (first_place, first), *others = programs.items()
    for place, program in others:
        if _ranks(program) != _ranks(first):
            raise ValueError(
                "fn must return the same names, with the same numbers of dimensions, in every "
                f"cell. They are {_ranks(first)} for {describe(axes, first_place)}, but "
                f"{_ranks(program)} for {describe(axes, place)}."
            )
    outputs = {}
    for name in first.names:
        arrays = [program.outputs[name] for program in programs.values()]
        shapes, dtype = {a.shape for a in arrays}, np.result_type(*{a.dtype for a in arrays})
        if len(shapes) > 1 and dtype.kind not in "fc":
            dtype = np.dtype(np.float64)  # To hold the NaN that pads the shorter ones.
        outputs[name] = Output(tuple(map(max, zip(*shapes, strict=True))), dtype)
    return outputs


def function_name(fn: Callable[..., Any]) -> str:
    """The name of `fn`, without its module, which changes when a script is imported."""
    if isinstance(fn, functools.partial):
        bound = [*enumerate(fn.args), *sorted(fn.keywords.items())]
        shown = [f"{name}={label_of(value)!r}" for name, value in bound if np.isscalar(value)]
        return f"{function_name(fn.func)}({', '.join(shown)})" if shown else function_name(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def _as_index(cells: np.ndarray) -> Any:
    """`cells` as a slice if they are consecutive, which is many times quicker to assign to."""
    if len(cells) and (np.diff(cells) == 1).all():
        return slice(int(cells[0]), int(cells[-1]) + 1)
    return cells.astype(np.intp)


def _coordinate(labels: np.ndarray) -> Any:
    if labels.dtype != object:
        return labels
    # Left to infer a type, pandas turns None among strings into NaN.
    return import_extra("pandas", "sweeps").Index(labels, dtype=object, tupleize_cols=False)


def _ranks(program: Program) -> dict[str, int]:
    return {name: array.ndim for name, array in program.outputs.items()}
