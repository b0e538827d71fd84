"""What every figure needs: axes to draw on, and labels that stay text."""

from typing import TYPE_CHECKING

from jaxbound.core import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None") -> "Axes":
    """`ax` itself, or the axes of a new figure."""
    if ax is not None:
        return ax
    return import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def literal(label: object) -> str:
    """A user's label, escaped so that Matplotlib does not read it as mathematics."""
    return str(label).replace("$", r"\$")
