"""The noise floor: what a decomposition shows when tasks differ only by sampling noise."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import OPEN_UNIT, Status, as_floats, poison, result, table
from jaxbound.core.staging import in_float64
from jaxbound.epistemic import margins
from jaxbound.epistemic.binning import shared_edges
from jaxbound.epistemic.spread import key_or_fixed
from jaxbound.epistemic.tasks import Tasks, require_tasks


@result
class NoiseFloor:
    """Each statistic's mean when all tasks are equal and have their observed numbers of rows.

    Attributes:
        shift: D. Zero with no target.
        dispersion: M2.
        mean_error: The mean e of a predictor that equals the tasks' true distribution.
        quantile: The (1 - delta)-quantile of those errors.
        cvar: The mean of the worst delta share of them.
    """

    shift: jax.Array
    dispersion: jax.Array
    mean_error: jax.Array
    quantile: jax.Array
    cvar: jax.Array

    def __str__(self) -> str:
        return table("Noise floor", vars(self).items())


def noise_floor(
    source: Tasks, target: Tasks | None = None, *, delta: Any = 0.1, key: jax.Array | None = None
) -> NoiseFloor:
    """What histograms of these sizes would show if all tasks were the same, by simulation.

    A statistic near its floor says little about the tasks. The floor is zero for tasks that are
    not histograms from `Tasks.from_data`. It works under `jit` and `vmap`, and has no gradient.

    Args:
        source: The source tasks.
        target: The target tasks. All but `shift` refer to these, or without them to the source.
        delta: The level of `quantile` and `cvar`.
        key: A random key. By default the simulation is fixed.
    """
    sides = [require_tasks("source", source)]
    sides += [] if target is None else [require_tasks("target", target)]
    shared_edges(source, target)
    delta = as_floats("delta", delta, ndim=0)
    status = OPEN_UNIT.check("delta", delta, Status.INVALID_DELTA)
    counted = [None if side.counts is None else (side.counts, side.weights) for side in sides]
    return _simulate(counted, delta, key_or_fixed(key), status)


@jax.jit
def _simulate(sides: list[Any], delta: jax.Array, key: jax.Array, status: Any) -> NoiseFloor:
    if not any(sides):
        return poison(NoiseFloor(*jnp.zeros(5)), status)
    return poison(in_float64(_floor, *jax.lax.stop_gradient((sides, delta)), key), status)


def _floor(sides: list[Any], delta: jax.Array, key: jax.Array) -> NoiseFloor:
    counted = [side for side in sides if side]
    rows = [counts.sum(1).astype(float) for counts, _ in counted]
    centres = [w @ (counts / n[:, None]) for (counts, w), n in zip(counted, rows, strict=True)]
    # D is simulated with both sides equal to their average, and the rest around the last side.
    truths, sizes = [sum(centres) / len(centres)] * len(counted) + centres[-1:], rows + rows[-1:]
    truth = jnp.concatenate([jnp.tile(p, (len(n), 1)) for p, n in zip(truths, sizes, strict=True)])
    size = jnp.concatenate(sizes)
    shape = (min(max(2**17 // truth.size, 2), 256), *truth.shape)
    # Versions of JAX disagree on what `multinomial` means by `shape`, so broadcast here.
    repeated = jnp.broadcast_to(size, shape[:-1]), jnp.broadcast_to(truth, shape)
    drawn = jax.random.multinomial(key, *repeated) / size[:, None]
    weights = counted[-1][1] / counted[-1][1].sum()

    def statistics(histograms: jax.Array) -> NoiseFloor:
        gaps, own = jnp.split(histograms - truth, [len(size) - len(weights)])
        signed = jnp.concatenate([w * sign for (_, w), sign in zip(counted, (1, -1), strict=False)])
        shift = jnp.abs(signed @ gaps).sum() / 2 * (len(sides) - 1)
        own *= sides[-1] is not None
        errors, deviations = (jnp.abs(a).sum(1) / 2 for a in (own, own - weights @ own))
        quantile = margins.quantile(errors, weights, jnp.zeros(()), delta)
        cvar = margins.cvar(errors, weights, delta)
        return NoiseFloor(shift, weights @ deviations**2, weights @ errors, quantile, cvar)

    return jax.tree.map(jnp.mean, jax.vmap(statistics)(drawn))
