"""Margins before any target task is seen, for shifts within a total variation neighbourhood."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import (
    FINITE,
    OPEN_UNIT,
    UNIT,
    Result,
    Rule,
    Status,
    choose,
    is_concrete,
    optional_key,
    poison,
    result,
    static,
    table,
)
from jaxbound.core.gradients import spoil
from jaxbound.core.staging import in_float64
from jaxbound.distributions.boxes import Box, box
from jaxbound.distributions.mixture import working_dtype
from jaxbound.epistemic import cells, margins, report
from jaxbound.epistemic.binning import (
    are_coded,
    require_categorical,
    require_histograms,
    shared_edges,
)
from jaxbound.epistemic.decomposition import Decomposition, require_decomposition
from jaxbound.epistemic.evidence import METHODS, read_confidence
from jaxbound.epistemic.spread import diameter, variability
from jaxbound.epistemic.tasks import Tasks, require_tasks

_METHODS = {"task": ("worst", "diameter", "published"), "law": METHODS}
_ASSUMPTIONS = {
    "task": "It assumes that every target task is within epsilon of one of these source tasks.",
    "law": "It assumes that the source and target task distributions are within epsilon.",
}
_AT_LEAST_ONE = Rule(lambda x: (x >= 1) & (x < float("inf")), "finite and at least 1")
_SIGNED_UNIT = Rule(lambda x: abs(x) <= 1, "between -1 and 1")
_SAME = 1e-6  # Tasks that are nearer than this are one task.


@result
class Neighbourhood(Result):
    """Margins for every target within `epsilon` of the source. See `neighbourhood`.

    Attributes:
        decomposition: The predictor's decomposition on the source tasks.
        epsilon: The radius.
        beta: β, or None.
        shift: The D of the published bound, or None.
        status: `Status` bits.
        model: "task" or "law".
        nested: Whether no task has more than β times its source weight in the target.
    """

    decomposition: Decomposition
    epsilon: jax.Array
    beta: Any
    shift: Any
    status: jax.Array
    model: str = static()
    nested: bool = static()

    @property
    def task_margins(self) -> jax.Array:
        """For each source task, a sure bound on the error on any task within `epsilon` of it."""
        return poison(self.decomposition.errors + self.epsilon[..., None], self.status)

    def margin(self, delta: Any, method: str | None = None, *, confidence: Any = None) -> jax.Array:
        """An m with Pr(e > m) ≤ delta for a target task. 1 or more is vacuous.

        Args:
            delta: A level, or an array of levels.
            method: For the "task" model, "worst" (the default) is the greatest source error plus ε
                and "diameter" is B + C + diam + ε; both hold surely, whatever `delta` is. For the
                "law" model it is a method of `Decomposition.margin`, "quantile" by default, which
                is applied at the level delta - ε. "published" is **no guarantee** in either model.
            confidence: As in `Decomposition.margin`.
        """
        return self._ask(OPEN_UNIT.read("delta", delta), method, confidence, tail=False)

    def tail_probability(
        self, margin: Any, method: str | None = None, *, confidence: Any = None
    ) -> jax.Array:
        """A bound on Pr(e > margin) for a target task: the inverse of `margin`."""
        return self._ask(FINITE.read("margin", margin), method, confidence, tail=True)

    def _ask(self, at: Any, method: str | None, confidence: Any, tail: bool) -> jax.Array:
        d, known = self.decomposition, _METHODS[self.model]
        method = choose("method", known[0] if method is None else method, known)
        tasks = d.tasks.unlabelled()
        bare = replace(self, decomposition=replace(d, tasks=tasks, source=tasks))
        return bare._evaluate(at, method, read_confidence(confidence, method), tail)

    @functools.partial(jax.jit, static_argnums=(2, 4))
    def _evaluate(self, at: Any, method: str, confidence: Any, tail: bool) -> jax.Array:
        if self.status.ndim:  # A batch of results from vmap, whose axes come first.
            return jax.vmap(lambda one: one._evaluate(at, method, confidence, tail))(self)
        d = self.decomposition
        if method == "published":
            rule = margins.moment_tail if tail else margins.moment_margin
            value = rule(*self._published(), at, one_sided=False)
        elif self.model == "task":
            if method == "worst":
                sure = jnp.where(d.tasks.raw_weights > 0, d.errors, 0).max() + self.epsilon
            else:
                sure = d.bias + d.convergence + _width(d) + self.epsilon
            value = jnp.where(at >= sure, 0.0, 1.0) if tail else sure + jnp.zeros_like(at)
        elif tail:
            level = d.tail_probability(at, method, confidence=confidence)
            value = jnp.minimum(level + self.epsilon, level * self.beta if self.nested else 1)
            value = jnp.where(at >= 1, 0, jnp.minimum(value, 1))
        else:
            level = at - self.epsilon / margins.ROUNDING
            level = jnp.maximum(level, at / self.beta) if self.nested else level
            usable = OPEN_UNIT.holds(level)
            found = d.margin(jnp.where(usable, level, 0.5), method, confidence=confidence)
            value = jnp.where(usable, found, 1.0)
        bad = ~(FINITE if tail else OPEN_UNIT).holds(at)
        return poison(spoil(value, bad, (d.errors, d.convergence, self.epsilon)), self.status)

    def _published(self) -> tuple[jax.Array, jax.Array]:
        """B + C + D, and the paper's bound on the target's variability."""
        if self.beta is None:
            raise ValueError('The "published" margin needs beta: pass it to jb.neighbourhood.')
        d = self.decomposition
        reach = self.epsilon + (_width(d) if self.model == "task" else 0)
        centre = d.bias + d.convergence + (reach if self.shift is None else self.shift)
        return centre, self.beta * (variability(d.tasks).lower + reach**2)

    def __str__(self) -> str:
        title = f"Epistemic error within a {self.model} neighbourhood of the source"
        if not is_concrete(self):
            return f"{title} (traced)"
        d, rows = self.decomposition, [("epsilon", self.epsilon, "")]
        sure = self.model == "task" and not self.status.any()
        standing = "guarantee" if sure else report.standing(d, "quantile")
        for delta in (0.1,) if sure else (0.1, 0.25, 0.5):
            label = "sure margin" if sure else f"{report.percent(1 - delta)} margin"
            rows.append((label, self.margin(delta), report.verdict(self.margin(delta), standing)))
        notes = [f"Status: {self.message}.", _ASSUMPTIONS[self.model], *report.scope(d)]
        return table(title, rows, notes)


def _width(d: Decomposition) -> jax.Array:
    """The diameter, kept sound where its search falls short: the proof needs only diam ≥ T."""
    return jnp.maximum(diameter(d.tasks), jnp.where(d.tasks.raw_weights > 0, d.deviations, 0).max())


def neighbourhood(
    decomposition: Decomposition,
    epsilon: Any,
    model: str = "task",
    *,
    beta: Any = None,
    nested: bool = False,
    shift: Any = None,
) -> Neighbourhood:
    """Margins from the source tasks and a radius ε alone.

    - "task": every target task is within ε in TV of one of these source tasks, in any proportions.
      Then e ≤ (the error on that source task) + ε.
    - "law": the target task distribution is within ε in TV of the source's, as when up to a share ε
      of the tasks is replaced by anything. Then Pr_target(e > m) ≤ Pr_source(e > m) + ε.

    Args:
        decomposition: `decompose(predictor, source)`, with no target. For the Bayesian forms, pass
            it through `bayesian_transfer` first.
        epsilon: The radius, from 0 to 1.
        model: "task" or "law".
        beta: β, as from `beta`. Only the published bound and `nested` use it.
        nested: For the "law" model, states that no task has more than β times its source weight in
            the target. Then also Pr_target(e > m) ≤ β Pr_source(e > m).
        shift: D or D_learner, for the published bound only. By default, diam + ε or ε.
    """
    d = require_decomposition(decomposition)
    if d.held_out:
        raise ValueError("A neighbourhood stands in for the target: call decompose without one.")
    if nested and (beta is None or model != "law"):
        raise ValueError('nested=True needs beta and model="law".')
    given = {
        "epsilon": (epsilon, UNIT),
        "beta": (beta, _AT_LEAST_ONE),
        "shift": (shift, _SIGNED_UNIT),
    }
    values: dict[str, Any] = {"beta": None, "shift": None}
    status = 0
    for name, (value, rule) in given.items():
        if value is not None or name == "epsilon":
            values[name], fault = rule.scalar(name, value, Status.INVALID_SETTING)
            status |= fault
    values, status = _broadcast(values, d.status, status)
    model = choose("model", model, _METHODS)
    return Neighbourhood(d, **values, status=status, model=model, nested=bool(nested))


@jax.jit
def _broadcast(values: dict[str, Any], status: jax.Array, faults: Any) -> Any:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, status.shape), values), status | faults


def least_epsilon(
    source: Tasks, target: Tasks, model: str = "task", *, key: jax.Array | None = None
) -> jax.Array:
    """The least radius whose `neighbourhood` of the source holds these target tasks.

    For "task" it is the greatest distance from a target task to its nearest source task. For "law"
    it is the TV between the two sets of weights, where tasks within 1e-6 count as the same. That is
    1 for samples that share no task, so it only informs about populations.

    It is exact for categorical tasks. Others are matched on shared Sobol points, and every match is
    then measured as by `tv`. So a poor match can only make the radius larger than it need be.

    Args:
        source: The source tasks.
        target: The target tasks.
        model: "task" or "law".
        key: Scrambles the points on which tasks are matched. By default the scramble is fixed.
    """
    edges = shared_edges(require_tasks("source", source), require_tasks("target", target))
    boxes = [box(source.barycenter), box(target.barycenter)]
    model = choose("model", model, _METHODS)
    coded = are_coded(source, target)
    return _least_epsilon(boxes, edges, optional_key(key), coded, model, working_dtype())


@jax.jit(static_argnums=(3, 4, 5))
def _least_epsilon(
    boxes: list[Box], edges: Any, key: Any, coded: bool, model: str, dtype: str
) -> jax.Array:
    def measure(boxes: list[Box], edges: Any, key: jax.Array) -> jax.Array:
        batches = list(map(cells.as_blends, boxes))
        for name, batch in zip(("source", "target"), batches, strict=True):
            require_histograms(name, batch, edges)
            if coded:
                require_categorical(name, batch)
        old, new = map(cells.task_weights, batches)
        masses = cells.masses(jax.lax.stop_gradient(batches), key, 2**12).astype(dtype)
        tables = jnp.split(masses, [len(old)])

        def matched(side: int) -> tuple[jax.Array, jax.Array]:
            """For each source or target task, a near source task and the true distance to it."""
            partners = cells.nearest(tables[side], tables[0], old > 0, _SAME)
            pairs = [partners, jnp.arange(len(partners))]
            return partners, cells.between([batches[0], batches[side]], pairs, key, dtype)

        partners, gaps = matched(1)
        if model == "task":
            radius = jnp.where(new > 0, gaps, 0).max()
        else:
            twins, apart = matched(0)
            twins = jnp.where(apart <= _SAME, twins, jnp.arange(len(old)))
            excess = jnp.zeros_like(old).at[twins].add(old).at[partners].add(-new * (gaps <= _SAME))
            radius = jnp.minimum(jnp.maximum(excess, 0).sum(), 1)
        bad = ~(cells.all_valid(batches[0]) & cells.all_valid(batches[1]))
        bad |= edges is not None and jnp.isnan(edges).any()
        return spoil(radius, bad, [batch.law for batch in batches])

    return in_float64(measure, boxes, edges, cells.key_or_fixed(key))
