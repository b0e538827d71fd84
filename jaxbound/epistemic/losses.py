"""A margin on the TV error, as margins on the L1, Hellinger and cross-entropy losses."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import (
    UNIT,
    Result,
    Status,
    as_floats,
    is_concrete,
    poison,
    result,
    static,
    table,
)
from jaxbound.core.gradients import safe_sqrt
from jaxbound.divergences import entropy
from jaxbound.epistemic import report
from jaxbound.epistemic.decomposition import Decomposition, require_decomposition
from jaxbound.epistemic.tasks import Tasks


@result
class LossMargins(Result):
    """Margins that are exceeded only when the TV margin is, so all of them hold together.

    Attributes:
        tv: The margin m on e.
        l1: 2m, on ∫|p - q|.
        squared_hellinger: m, on H².
        hellinger: √m, on H.
        kl: The epistemic part of the cross-entropy: a margin on KL(task‖predictor), which is the
            cross-entropy less the new task's own entropy. It is log(1 + 2m²/b) for a predictor
            that gives each of finitely many outcomes at least b, and otherwise infinite.
            The "published" method gives the paper's 2m²/b.
        aleatoric: The aleatoric part: the entropy of each task at hand, in nats. None where b is
            not known, since there is then no margin to add it to.
        delta: The level.
        decomposition: What the margins came from.
        status: `Status` bits.
        method: The method of the TV margin.
        confidence: Its confidence, or None.
    """

    tv: jax.Array
    l1: jax.Array
    squared_hellinger: jax.Array
    hellinger: jax.Array
    kl: jax.Array
    aleatoric: Any
    delta: jax.Array
    decomposition: Decomposition
    status: jax.Array
    confidence: Any
    method: str = static()

    def cross_entropy(self, task_entropy: Any = None) -> jax.Array:
        """The margin on the cross-entropy for a task of this entropy, by default each task's."""
        if task_entropy is not None:
            return as_floats("task_entropy", task_entropy) + self.kl
        if self.aleatoric is None:
            raise ValueError(
                "A cross-entropy margin needs finitely many outcomes. Use categorical or binned "
                "tasks, or pass min_probability."
            )
        return self.aleatoric + self.kl[..., None]

    def __str__(self) -> str:
        if not is_concrete(self):
            return "Margins on other losses (traced)"
        d = self.decomposition
        rows = [
            ("total variation", self.tv),
            ("L1", self.l1),
            ("squared Hellinger", self.squared_hellinger),
            ("Hellinger", self.hellinger),
            ("cross-entropy, epistemic part", self.kl),
        ]
        if self.aleatoric is not None:
            mean = (d.tasks.weights * self.aleatoric).sum(-1)
            rows.append(("cross-entropy, mean aleatoric part", mean))
        sure = None if self.confidence is None else jnp.min(self.confidence)
        standing = report.verdict(self.tv, report.standing(d, self.method, sure))
        notes = [f"Standing: {standing}.", f"Status: {self.message}.", *report.scope(d)]
        return table("Margins on other losses", [("delta", self.delta), *rows], notes)


def loss_margins(
    decomposition: Decomposition,
    delta: Any = 0.1,
    method: str = "quantile",
    *,
    confidence: Any = None,
    learner_view: bool = False,
    min_probability: Any = None,
) -> LossMargins:
    """Converts `decomposition.margin(delta, method)` into margins on other losses.

    With covariates, each loss is averaged over the X points. An average error of m can hide a
    larger one at a single point, so the margin on KL is then log(1 + 2 min(X m², m)/b).

    Args:
        decomposition: From `decompose`.
        delta: One level.
        method: As in `Decomposition.margin`.
        confidence: As in `Decomposition.margin`.
        learner_view: As in `Decomposition.margin`.
        min_probability: b, the least probability that the predictor gives any outcome that a task
            can have. It is found for you if the predictor is categorical or binned.
    """
    d = require_decomposition(decomposition)
    delta = as_floats("delta", delta, ndim=0)
    m = d.margin(delta, method, confidence=confidence, learner_view=learner_view)
    least, status = d.least_probability, d.status
    if min_probability is not None:
        if not d.tasks.discrete:
            raise ValueError(
                "min_probability needs tasks with finitely many outcomes: no TV margin bounds the "
                "cross-entropy of continuous ones."
            )
        least = as_floats("min_probability", min_probability, ndim=0)
        status = status | UNIT.check("min_probability", least, Status.INVALID_SETTING)
    points = math.prod(d.tasks.barycenter.batch_shape)
    return LossMargins(
        **_converted(m, least, status, points, method == "published"),
        aleatoric=None if least is None else _entropies(d.tasks.unlabelled()),
        delta=delta,
        decomposition=d,
        status=status,
        confidence=confidence,
        method=method,
    )


@jax.jit(static_argnums=(3, 4))
def _converted(m: jax.Array, least: Any, status: Any, points: int, published: bool) -> Any:
    least = jnp.zeros(()) if least is None else least
    square = m**2 if points == 1 or published else jnp.minimum(points * m**2, m)
    chi_squared = 2 * square / jnp.where(least > 0, least, 1) + jnp.where(least > 0, 0, jnp.inf)
    kl = poison(chi_squared if published else jnp.log1p(chi_squared), status)
    return {"tv": m, "l1": 2 * m, "squared_hellinger": m, "hellinger": safe_sqrt(m), "kl": kl}


@jax.jit
def _entropies(tasks: Tasks) -> jax.Array:
    if tasks.barycenter.mapped_axes:
        return jax.vmap(_entropies)(tasks)
    components = tasks.components
    if isinstance(components, list):
        return jnp.stack([entropy(task).value.mean() for task in components])
    return entropy(components).value.reshape(len(tasks), -1).mean(1)
