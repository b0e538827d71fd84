"""Puts a predictor on the same outcomes as tasks that are histograms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxbound.core import as_floats, is_concrete
from jaxbound.core.gradients import spoil
from jaxbound.core.staging import in_float64
from jaxbound.distributions.batch import Batch, map_members
from jaxbound.distributions.boxes import Box, box_distribution
from jaxbound.distributions.convert import as_laws, simplify
from jaxbound.distributions.finite import Table
from jaxbound.distributions.law import Law
from jaxbound.distributions.mixture import working_dtype
from jaxbound.divergences.bins import log_bin_masses
from jaxbound.epistemic.histograms import as_cuts, as_edges
from jaxbound.epistemic.tasks import Tasks


def shared_edges(source: Tasks, target: Tasks | None) -> Any:
    """The bin edges of the tasks, or None. Source and target must agree on them."""
    if target is None:
        return source.cuts
    _require_same_outcomes(source, target)
    a, b = source.cuts, target.cuts
    if a is None or b is None:
        return b if a is None else a
    if a.shape != b.shape or (
        is_concrete(a, b) and not np.array_equal(np.float32(a), np.float32(b))
    ):
        raise ValueError(
            f"source and target must share their bins, but have edges {a} and {b}. "
            "Build the target with bins=source.edges."
        )
    return a if is_concrete(a, b) else a * jnp.where(jnp.all(a == b), 1, jnp.nan)


def _require_same_outcomes(source: Tasks, target: Tasks) -> None:
    named = [t for t in (source, target) if t.categories is not None or t.edges is not None]
    if len(named) == 2 and source.categories != target.categories:
        raise ValueError(
            "source and target must list the same categories in the same order, but have "
            f"{source.categories} and {target.categories}."
        )
    a, b = source.covariates, target.covariates
    comparable = a is not None and b is not None and is_concrete(a, b)
    if comparable and not np.array_equal(np.float32(a), np.float32(b)):
        raise ValueError("source and target must share their covariate points, `at`.")


def are_coded(source: Tasks, target: Tasks | None) -> bool:
    """Whether the tasks' outcomes are codes that stand for other categories than 0, 1, 2, ..."""
    categories = source.categories or (source if target is None else target).categories or ()
    return categories != tuple(range(len(categories)))


def require_categorical(name: str, batch: Batch) -> None:
    """Only a categorical distribution can be compared with codes."""
    if not isinstance(simplify(batch).law, Table):
        raise ValueError(
            f"{name} must be Categorical or Bernoulli, in the order of the tasks' categories. "
            "To compare a distribution of numbers, build the tasks with bins=."
        )


def require_histograms(name: str, batch: Batch, edges: Any) -> None:
    """Tasks can be compared with histograms only if they are tables on the same bins."""
    if edges is not None and simplify(batch).law.traits.atoms != len(edges) + 1:
        raise ValueError(f"The {name} tasks must be histograms on the same bins as the others.")


def on_bins(name: str, batch: Batch, edges: Any, dtype: str) -> tuple[Batch, jax.Array]:
    """Laws as tables over the bins, and whether each converged. Call it inside `in_float64`.

    A categorical distribution is taken to be over the bins already. With no edges nothing changes.
    """
    if edges is None or isinstance(batch.law, Table):
        if edges is not None and batch.law.traits.atoms != len(edges) + 1:
            count = batch.law.traits.atoms
            raise ValueError(
                f"{name} has {count} categories but the tasks have {len(edges) + 1} bins, and each "
                "category stands for one bin. If they are outcomes, build tasks with categories=."
            )
        return batch, jnp.ones(batch.shape, bool)
    if shape := batch.law.traits.event_shape:
        raise ValueError(
            f"{name} has event shape {shape} but the tasks are histograms of a scalar."
        )

    def member(law: Law) -> Any:
        logs, converged = log_bin_masses(law, jax.lax.stop_gradient(edges), dtype)
        return Table.from_logits(spoil(logs, ~law.valid() | jnp.isnan(edges).any(), law)), converged

    tables, converged = map_members(member, [batch], group=256)
    return Batch(tables, batch.shape), converged


def binned(distribution: dist.Distribution, edges: Any) -> dist.Distribution:
    """A scalar distribution as a categorical one over the bins between `edges`, in log space.

    Bins are closed on the left and open-ended, as in `Tasks.from_data`. It is differentiable in the
    distribution's parameters. If `edges` is None, the distribution is returned as it is. A
    categorical or Bernoulli one is taken to be over these bins already.
    """
    if edges is None:
        return distribution
    cuts = as_cuts(as_edges("edges", edges)) if is_concrete(edges) else edges
    edges = as_floats("edges", cuts, ndim=1)
    logits = _logits(box_distribution("distribution", distribution), edges)
    return dist.CategoricalLogits(logits, validate_args=False)


@jax.jit
def _logits(boxed: Box, edges: jax.Array) -> jax.Array:
    dtype = working_dtype()

    def logits(boxed: Box, edges: jax.Array) -> jax.Array:
        tables, converged = on_bins("The predictor", as_laws(boxed, "float64"), edges, dtype)
        return tables.law.log_probs + jnp.where(converged, 0, jnp.nan)[..., None]

    return in_float64(logits, boxed, edges)
