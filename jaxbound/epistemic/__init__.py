"""Epistemic error on new tasks: its decomposition, and margins that hold."""

from jaxbound.epistemic.binning import binned
from jaxbound.epistemic.decomposition import Decomposition, decompose
from jaxbound.epistemic.tasks import Tasks

__all__ = ["Decomposition", "Tasks", "binned", "decompose"]
