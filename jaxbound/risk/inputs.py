"""Users' rows and settings, checked and brought to the form that the bounds take."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import (
    FINITE,
    NON_NEGATIVE,
    OPEN_UNIT,
    POSITIVE,
    Rule,
    Status,
    as_floats,
    check_row_order,
    flag,
)

SIDES = {"both": ("lower", "upper"), "lower": ("lower",), "upper": ("upper",)}
UNIT_RANGE = (0.0, 1.0)
_SPAN = Rule(lambda span: (span > 0) & (span < np.inf), "positive and finite")


class Rows(NamedTuple):
    """The evaluation samples: n source rows and M target rows, which are never paired."""

    losses: Any
    weights: Any
    source_predictions: Any = None
    target_predictions: Any = None
    target_weights: Any = None

    def map_losses(self, change: Any) -> "Rows":
        """The rows with `change` applied to the losses and to their predictions."""
        fields = ("losses", "source_predictions", "target_predictions")
        return self._replace(**jax.tree.map(change, {f: getattr(self, f) for f in fields}))

    def facing(self, end: str) -> "Rows":
        """Rows whose lower end gives this `end`: an upper bound on ℓ is a lower bound on 1 − ℓ."""
        return self if end == "lower" else self.map_losses(lambda loss: 1 - loss)


class Scale(NamedTuple):
    """The range of the loss. Bounds are derived on [0, 1] and mapped back."""

    low: Any
    high: Any

    @property
    def span(self) -> Any:
        return self.high - self.low

    def to_unit(self, loss: Any) -> Any:
        return (loss - self.low) / self.span

    def from_unit(self, loss: Any) -> Any:
        return self.low + self.span * loss

    def check(self, **losses: Any) -> Any:
        """Raises if a concrete loss is out of range. Returns the status of traced ones."""
        given = {name: values for name, values in losses.items() if values is not None}
        bit = Status.INVALID_LOSSES
        status: Any = 0

        def inside(values: Any) -> Any:
            return (values >= self.low) & (values <= self.high)

        for name, values in given.items():
            if not isinstance(self.low, jax.core.Tracer):
                wording = f"within loss_range=({self.low:g}, {self.high:g}) and not missing"
                status |= Rule(inside, wording).check(name, values, bit)
            else:
                status |= flag(~jnp.all(inside(jnp.asarray(values))), bit)
        return status


def aligned(**columns: Any) -> list[Any]:
    """Columns that describe the same rows, as float arrays. A `None` stays `None`."""
    given = {name: value for name, value in columns.items() if value is not None}
    arrays = {name: as_floats(name, value, ndim=1) for name, value in given.items()}
    if not arrays:
        return [None] * len(columns)
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(array):,}" for name, array in arrays.items())
        raise ValueError(f"These need the same length, one entry for each row: {lengths}.")
    for name, array in arrays.items():
        if len(array) == 0:
            raise ValueError(f"{name} is empty: it needs at least one row.")
    check_row_order(**given)
    return [arrays.get(name) for name in columns]


def read_scale(loss_range: Any) -> tuple[Scale, Any]:
    """The loss range and its status."""
    if loss_range is UNIT_RANGE:
        return Scale(*np.array(UNIT_RANGE, jax.dtypes.canonicalize_dtype(float))), 0
    ends = as_floats("loss_range", loss_range)
    if ends.shape != (2,):
        raise ValueError(f"loss_range must be a pair (low, high), but got {loss_range!r}.")
    ends = ends if isinstance(ends, jax.core.Tracer) else np.asarray(ends)
    scale = Scale(ends[0], ends[1])
    return scale, _SPAN.check("high - low of loss_range", scale.span, Status.INVALID_SETTING)


def read_rows(given: Rows, scale: Scale) -> tuple[Rows, Any]:
    """The rows as float arrays, and their status."""
    if given.losses is None or given.weights is None:
        raise ValueError("losses and weights are both needed, with one entry for each source row.")
    columns = list(given._asdict().items())
    rows = Rows(*aligned(**dict(columns[:3])), *aligned(**dict(columns[3:])))
    status = scale.check(
        losses=rows.losses,
        source_predictions=rows.source_predictions,
        target_predictions=rows.target_predictions,
    )
    status |= NON_NEGATIVE.check("weights", rows.weights, Status.INVALID_WEIGHTS)
    if rows.target_weights is not None:
        status |= NON_NEGATIVE.check("target_weights", rows.target_weights, Status.INVALID_WEIGHTS)
    return rows, status


_SETTINGS = {
    "delta": (OPEN_UNIT, Status.INVALID_DELTA),
    "ratio_error": (NON_NEGATIVE, Status.INVALID_SETTING),
    "tau": (POSITIVE, Status.INVALID_SETTING),
    "level": (FINITE, Status.INVALID_SETTING),
    "n": (Rule(lambda n: (n >= 2) & (n < np.inf), "at least 2"), Status.INVALID_SETTING),
}


def read_settings(**given: Any) -> tuple[list[Any], Any]:
    """Numeric settings as float scalars, in the order given, and their status."""
    settings, status = [], 0
    for name, value in given.items():
        rule, bit = _SETTINGS[name]
        setting, fault = rule.scalar(name, value, bit)
        settings.append(setting)
        status |= fault
    return settings, status
