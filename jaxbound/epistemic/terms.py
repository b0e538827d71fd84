"""Computes every distance in a decomposition, and averages them over covariate points."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import Status, flag
from jaxbound.core.gradients import spoil
from jaxbound.core.staging import in_float64
from jaxbound.distributions.batch import Batch, common_shape, map_members
from jaxbound.distributions.boxes import Box, unbox
from jaxbound.distributions.convert import as_laws, simplify
from jaxbound.distributions.finite import Table
from jaxbound.distributions.mixture import Mixture
from jaxbound.divergences import shared
from jaxbound.divergences.methods import Options
from jaxbound.epistemic.binning import on_bins


class Terms(NamedTuple):
    """The distances of a decomposition, or their numerical errors."""

    bias: jax.Array  # B = TV(best, source barycenter)
    convergence: jax.Array  # C = TV(predictor, best)
    shift: jax.Array  # D = TV(source barycenter, target barycenter)
    best_to_target: jax.Array  # TV(best, target barycenter)
    predictor_to_source: jax.Array  # TV(predictor, source barycenter)
    errors: jax.Array  # e = TV(predictor, task)
    deviations: jax.Array  # T = TV(barycenter, task)


_PAIRS = (
    ("best", "source"),
    ("predictor", "best"),
    ("source", "target"),
    ("best", "target"),
    ("predictor", "source"),
)


@functools.partial(jax.jit, static_argnames=("options", "coded"))
def measure(
    boxes: dict[str, Box], edges: Any, key: Any, options: Options, coded: bool
) -> tuple[Terms, Terms, Any, jax.Array]:
    """The terms, their errors, the predictor's least probability, and a status.

    `boxes` holds the "predictor" and the "source" barycenter, and may hold "best" and "target".
    Either of those that is missing is the source barycenter. `coded` says that the tasks' outcomes
    are codes for categories, which only a categorical distribution can be compared with.
    """
    return in_float64(functools.partial(_measure, options=options, coded=coded), boxes, edges, key)


def _measure(boxes: dict[str, Box], edges: Any, key: Any, options: Options, coded: bool) -> Any:
    last = "target" if "target" in boxes else "source"
    names: list[str] = [name for name in ("predictor", "best", "source", "target") if name in boxes]
    mixture: Mixture = unbox(boxes[last])
    if mixture.mapped_axes or unbox(boxes["source"]).mapped_axes:
        raise ValueError("These tasks were built under vmap. Call decompose under vmap too.")
    dtype = options.dtype if math.prod(mixture.event_shape) > 1 else "float64"
    batches = {name: as_laws(boxes[name], dtype) for name in names[:-1]}
    batches[last] = mixture.as_blend(dtype)

    converged = jnp.array(True)
    for name in names:
        if coded and not isinstance(simplify(batches[name]).law, Table):
            raise ValueError(
                f"{name} must be Categorical or Bernoulli, in the order of the tasks' categories. "
                "To compare a distribution of numbers, build the tasks with bins=."
            )
        if name in ("predictor", "best"):
            batches[name], binned = on_bins(name, batches[name], edges, options.dtype)
            converged &= binned.all()
        elif edges is not None and simplify(batches[name]).law.traits.atoms != len(edges) + 1:
            raise ValueError(f"The {name} tasks must be histograms on the same bins as the others.")
    if len(set((shapes := {k: v.law.traits.event_shape for k, v in batches.items()}).values())) > 1:
        raise ValueError(f"The event shapes must agree, but they are {shapes}.")
    shape = common_shape(**{name: batch.shape for name, batch in batches.items()})
    of_tasks = np.broadcast_shapes(*(batches[name].shape for name in {"source", last}))
    if math.prod(shape) != math.prod(of_tasks):
        raise ValueError(
            f"The predictor or best has batch shape {shape}, but the tasks have covariate axes "
            f"{of_tasks} after their task axis. Use jb.Mixture to average predictors, or vmap to "
            "compare them."
        )

    def index(name: str) -> int:
        return names.index(name if name in names else "source")

    pairs = [(index(a), index(b)) for a, b in _PAIRS]
    points, sampled = math.prod(shape), shared.is_sampled([b.law for b in batches.values()])
    if sampled:  # Covariate points share the budget, since their errors average out.
        budget = (options.budget or 2**14 * len(names)) // points
        options = options._replace(budget=max(budget, 16 * len(names)))

    def at_point(*args: Any) -> Any:
        *laws, key = args
        valid = jnp.stack([law.valid() for law in laws]).all()
        return shared.distances(laws[:-1], laws[-1], pairs, key, options), valid

    keys = key if key is None or shape == () else jax.random.split(key, shape)
    size = sum(leaf.size for batch in batches.values() for leaf in jax.tree.leaves(batch.law))
    work = (options.budget if sampled else 1 if edges is not None else 1024) or 1
    found = map_members(
        at_point, list(batches.values()), keys, group=2**22 * points // (size * work)
    )
    (values, errors, settled), valid = Batch(found, shape).reshape((points,)).law
    errors = jnp.linalg.norm(errors, axis=0) / points if sampled else errors.mean(0)
    bad = ~valid.all()
    values = spoil(values.mean(0), bad, [batch.law for batch in batches.values()])
    weights = [unbox(boxes[name]).as_blend(dtype).law.weights for name in ("source", last)]
    unweighable = ~jnp.isfinite(jnp.concatenate(weights, axis=None)).all()
    unbinnable = edges is not None and jnp.isnan(edges).any()
    cause = jnp.where(unbinnable, Status.INVALID_SETTING.value, Status.INVALID_PARAMETERS.value)
    status = jnp.where(unweighable, Status.INVALID_WEIGHTS.value, cause) * bad
    status |= flag(~bad & ~(converged & settled.all()), Status.NOT_CONVERGED)

    def as_terms(flat: jax.Array) -> Terms:
        by_task = flat[len(pairs) :].reshape(2, -1)
        by_task = by_task[:, mixture.positions] if len(batches[last].law.stacks) > 1 else by_task
        return Terms(*flat[: len(pairs)], *by_task)

    predictor = batches["predictor"].law
    tabular = isinstance(predictor, Table) and isinstance(simplify(batches[last]).law, Table)
    least = predictor.probs.min() if tabular else None
    return as_terms(values), as_terms(jax.lax.stop_gradient(errors)), least, status
