"""Results are immutable pytrees that print as short tables."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxbound.core.status import explain

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Marks a field that is not an array. It must be hashable, and a new value recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def result(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


class Result:
    """What results with a `status` field have in common."""

    status: Any

    @property
    def message(self) -> str:
        """The status in words."""
        return explain(self.status)


def table(title: str, rows: Iterable[tuple[Any, ...]], notes: Iterable[str] = ()) -> str:
    """A title, then aligned rows of a label and its cells, then notes."""
    cells = [[_show(cell) for cell in row] for row in rows]
    columns = range(max(map(len, cells), default=0))
    widths = [max((len(row[i]) for row in cells if i + 1 < len(row)), default=0) for i in columns]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([title, *lines, *notes])


def _show(cell: Any) -> str:
    if isinstance(cell, str | jax.core.Tracer):
        return str(cell)
    value = np.asarray(cell)
    formats: Any = {"float_kind": "{:.4g}".format}
    return np.array2string(value, threshold=6, edgeitems=2, formatter=formats).replace("\n", "")
