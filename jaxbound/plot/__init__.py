"""Matplotlib figures of results. Each takes `ax=` and returns it. Needs the `plot` extra."""

from jaxbound.plot.epistemic import *
from jaxbound.plot.risk import *
