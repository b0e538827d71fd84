"""Computes every distance in a decomposition, and averages them over covariate points."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import Status, flag, optional_key, result, static
from jaxbound.core.devices import tuning
from jaxbound.core.gradients import spoil
from jaxbound.core.staging import in_float64
from jaxbound.distributions.batch import Batch, common_shape, map_members
from jaxbound.distributions.boxes import Box, box_distribution, unbox
from jaxbound.distributions.convert import as_laws, simplify
from jaxbound.distributions.finite import Table
from jaxbound.distributions.mixture import Mixture
from jaxbound.divergences import shared
from jaxbound.divergences.api import options_for
from jaxbound.divergences.closed_forms import closed_form
from jaxbound.divergences.deterministic import is_discrete
from jaxbound.divergences.integrands import TV
from jaxbound.divergences.methods import Options, estimate
from jaxbound.epistemic import cells
from jaxbound.epistemic.binning import (
    are_coded,
    on_bins,
    require_categorical,
    require_histograms,
    shared_edges,
)
from jaxbound.epistemic.tasks import Tasks, require_tasks


class Terms(NamedTuple):
    """The distances of a decomposition, or their numerical errors."""

    bias: jax.Array  # B = TV(best, source barycenter)
    convergence: jax.Array  # C = TV(predictor, best)
    shift: jax.Array  # D = TV(source barycenter, target barycenter)
    best_to_target: jax.Array  # TV(best, target barycenter)
    predictor_to_source: jax.Array  # TV(predictor, source barycenter)
    errors: jax.Array  # e = TV(predictor, task)
    deviations: jax.Array  # T = TV(barycenter, task)

    def summary(self, weights: jax.Array) -> dict[str, jax.Array]:
        """The fields of a `Decomposition` whose tasks have these weights."""
        fields = self._asdict()
        learner_shift = fields.pop("best_to_target") - self.bias
        return fields | {
            "learner_shift": learner_shift,
            "dispersion": (weights * self.deviations**2).sum(),
            "mean_error": (weights * self.errors).sum(),
        }


@result
class Question:
    """The checked arguments of a decomposition, with nothing that would compile it needlessly.

    `boxes` holds the "predictor" and the "source" barycenter, and may hold "best" and "target".
    Either of those that is missing is the source barycenter. `coded` says that the tasks' outcomes
    are codes for categories, which only a categorical distribution can be compared with.
    """

    boxes: dict[str, Box]
    edges: Any
    key: Any
    options: Options = static()
    coded: bool = static()

    def about(self, **boxes: Box) -> "Question":
        """The same question, with these distributions in place of its own."""
        return dataclasses.replace(self, boxes=self.boxes | boxes)


@result
class Answer:
    """What `measure` finds, and by which method. `weights` are those of the tasks in `errors`."""

    terms: Terms
    stderr: Terms
    weights: jax.Array
    least_probability: Any
    status: jax.Array
    method: str = static()


_PAIRS = (
    ("best", "source"),
    ("predictor", "best"),
    ("source", "target"),
    ("best", "target"),
    ("predictor", "source"),
)
_ORIGINS = {"errors": 0, "deviations": -1}  # The laws that these distances to tasks start from.


def ask(
    predictor: Any, source: Tasks, target: Tasks | None, best: Any, key: Any, num_samples: Any
) -> Question:
    """Checks and boxes the arguments of `decompose`."""
    given = {"predictor": predictor} | ({} if best is None else {"best": best})
    given["source"] = require_tasks("source", source).barycenter
    if target is not None:
        given["target"] = require_tasks("target", target).barycenter
    boxes = {name: box_distribution(name, d) for name, d in given.items()}
    edges, options = shared_edges(source, target), options_for("auto", num_samples)
    return Question(boxes, edges, optional_key(key), options, are_coded(source, target))


@functools.partial(jax.jit, static_argnums=1)
def measure(question: Question, wanted: tuple[str, ...] = ("pairs", *_ORIGINS)) -> Answer:
    """The terms that are `wanted`, and None for the others.

    "pairs" are the terms between the named distributions. "errors" and "deviations" are each half
    of the work, and one of them must be wanted. The errors alone may have a closed form.
    """
    return in_float64(lambda question: _measure(question, wanted), question)


def repeat(function: Callable[[Any], Any], rows: Any, like: Question) -> Any:
    """`function`, which measures questions like this one, of each of the `rows` of a pytree.

    Tables are measured many at a time, so that the work which they share is done once.
    """
    sides = [
        cells.as_blends(like.boxes[name]) for name in ("source", "target") if name in like.boxes
    ]
    size = sum(leaf.size for leaf in jax.tree.leaves(sides))
    group = min(8 * tuning().block // size, 128)
    if group < 2 or not cells.is_tabular(sides):
        return jax.lax.map(function, rows)
    return map_members(function, [Batch(rows, jax.tree.leaves(rows)[0].shape[:1])], group=group)


def _measure(question: Question, wanted: tuple[str, ...]) -> Answer:
    boxes, edges, key, options = question.boxes, question.edges, question.key, question.options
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
        if question.coded:
            require_categorical(name, batches[name])
        if name in ("predictor", "best"):
            batches[name], binned = on_bins(name, batches[name], edges, options.dtype)
            converged &= binned.all()
        else:
            require_histograms(name, batches[name], edges)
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

    formula = wanted == ("errors",) and _has_formula(batches["predictor"].law, batches[last].law)
    pairs = [] if formula else [(index(a), index(b)) for a, b in _PAIRS]
    origins = {name: origin for name, origin in _ORIGINS.items() if name in wanted}
    laws = [batch.law for batch in batches.values()]
    points, sampled = math.prod(shape), shared.is_sampled(laws)
    exact = formula or (is_discrete(laws) and not sampled)
    method = "exact" if exact else "qmc" if sampled else "quadrature"
    if sampled:  # Covariate points share the budget, since their errors average out.
        budget = (options.budget or 2**14 * len(names)) // points
        options = options._replace(budget=max(budget, 16 * len(names)))

    def at_point(*args: Any) -> Any:
        *laws, key = args
        valid = jnp.stack([law.valid() for law in laws]).all()
        if formula:
            each = jax.vmap(lambda task: estimate(TV, [laws[0], task], None, options))
            closed = each(laws[-1].stacks[0])
            return shared.Distances(closed.value, closed.stderr, jnp.array(True)), valid
        found = shared.distances(laws[:-1], laws[-1], pairs, [*origins.values()], key, options)
        return found, valid

    keys = key if key is None or shape == () else jax.random.split(key, shape)
    size = sum(leaf.size for leaf in jax.tree.leaves(laws))
    work = (options.budget if sampled else 1 if formula or edges is not None else 1024) or 1
    found = map_members(
        at_point, list(batches.values()), keys, group=2**22 * points // (size * work)
    )
    (values, errors, settled), valid = Batch(found, shape).reshape((points,)).law
    errors = jnp.linalg.norm(errors, axis=0) / points if sampled else errors.mean(0)
    bad = ~valid.all()
    values = spoil(values.mean(0), bad, laws)
    weights = [unbox(boxes[name]).as_blend(dtype).law.weights for name in ("source", last)]
    unweighable = ~jnp.isfinite(jnp.concatenate(weights, axis=None)).all()
    unbinnable = edges is not None and jnp.isnan(edges).any()
    cause = jnp.where(unbinnable, Status.INVALID_SETTING.value, Status.INVALID_PARAMETERS.value)
    status = jnp.where(unweighable, Status.INVALID_WEIGHTS.value, cause) * bad
    status |= flag(~bad & ~(converged & settled.all()), Status.NOT_CONVERGED)

    def as_terms(flat: jax.Array) -> Terms:
        rows = flat[len(pairs) :].reshape(len(origins), -1)
        rows = rows[:, mixture.positions] if len(batches[last].law.stacks) > 1 else rows
        found: Any = dict.fromkeys(_ORIGINS) | dict(zip(origins, rows, strict=True))
        between: Any = flat[: len(pairs)] if "pairs" in wanted else [None] * len(_PAIRS)
        return Terms(*between, **found)

    predictor = batches["predictor"].law
    tabular = isinstance(predictor, Table) and isinstance(simplify(batches[last]).law, Table)
    least = predictor.probs.min() if tabular else None
    stderr = as_terms(jax.lax.stop_gradient(errors))
    return Answer(as_terms(values), stderr, mixture.weights, least, status, method)


def _has_formula(predictor: Any, tasks: Any) -> bool:
    """Whether a density's TV to each task has a closed form."""
    laws = [predictor, *tasks.stacks]
    return len(laws) == 2 and not predictor.traits.integers and bool(closed_form(TV, laws))
