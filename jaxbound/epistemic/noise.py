"""The noise floor: what a decomposition shows when tasks differ only by sampling noise."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbound.core import OPEN_UNIT, Status, optional_key, poison, result, table
from jaxbound.core.staging import in_float64, largest
from jaxbound.divergences.shared import table_tv
from jaxbound.epistemic import margins
from jaxbound.epistemic.binning import shared_edges
from jaxbound.epistemic.cells import key_or_fixed
from jaxbound.epistemic.tasks import Tasks, require_tasks

_MOST_INVERTED = 1000  # Rows, so that a mass of 2⁻ⁿ is still a float64.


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
    not histograms from `Tasks.from_data`. Rows with weights w count as (Σw)²/Σw² rows. It works
    under `jit` and `vmap`, and has no gradient.

    Args:
        source: The source tasks.
        target: The target tasks. All but `shift` refer to these, or without them to the source.
        delta: The level of `quantile` and `cvar`.
        key: A random key. By default the simulation is fixed.
    """
    sides = [require_tasks("source", source)]
    sides += [] if target is None else [require_tasks("target", target)]
    shared_edges(source, target)
    delta, status = OPEN_UNIT.scalar("delta", delta, Status.INVALID_DELTA)
    return _simulate(list(map(_counted, sides)), delta, optional_key(key), status)


def _counted(tasks: Tasks) -> Any:
    counts = tasks.counts if tasks.effective_counts is None else tasks.effective_counts
    return None if counts is None else (counts, tasks.raw_weights)


@jax.jit
def _simulate(sides: list[Any], delta: jax.Array, key: Any, status: Any) -> NoiseFloor:
    if not any(sides):
        return poison(NoiseFloor(*jnp.zeros(5)), status)
    sides, delta = jax.lax.stop_gradient((sides, delta))
    return poison(in_float64(_floor, sides, delta, key_or_fixed(key)), status)


def _floor(sides: list[Any], delta: jax.Array, key: jax.Array) -> NoiseFloor:
    counted = [(counts, w / w.sum()) for counts, w in filter(None, sides)]
    rows = [jnp.round(counts.sum(1).astype(float)) for counts, _ in counted]
    centres = [w @ (counts / n[:, None]) for (counts, w), n in zip(counted, rows, strict=True)]
    # D is simulated with both sides equal to their average, and the rest around the last side.
    cases: list[Any] = [(sum(centres) / len(centres), n) for n in rows]
    cases.append((centres[-1], rows[-1]))
    repeats = min(max(2**17 // sum(len(p) * len(n) for p, n in cases), 2), 256)
    cases = cases if len(sides) == 2 else cases[-1:]
    truth = jnp.concatenate([jnp.tile(p, (len(n), 1)) for p, n in cases])
    size = jnp.concatenate([n for _, n in cases])
    drawn = _multinomial(key, jnp.tile(size, (repeats, 1)), truth) / size[:, None]
    weights = counted[-1][1]

    def statistics(histograms: jax.Array) -> NoiseFloor:
        gaps, own = jnp.split(histograms - truth, [len(size) - len(weights)])
        signed = jnp.concatenate([w * sign for (_, w), sign in zip(counted, (1, -1), strict=False)])
        shift = jnp.abs(signed @ gaps).sum() / 2 if len(sides) == 2 else jnp.zeros(())
        own *= sides[-1] is not None
        errors, deviations = table_tv(own, jnp.zeros(own.shape[1])), table_tv(own, weights @ own)
        rounded = errors.astype(jnp.float32)  # Far finer than the simulation, and faster to rank.
        quantile = margins.quantile(rounded, weights, jnp.zeros(()), delta)
        cvar = margins.cvar(rounded, weights, delta)
        return NoiseFloor(shift, weights @ deviations**2, weights @ errors, quantile, cvar)

    return jax.tree.map(jnp.mean, jax.vmap(statistics)(drawn))


def _multinomial(key: jax.Array, rows: jax.Array, probs: jax.Array) -> jax.Array:
    """Counts, repeats × tasks × bins. For few rows, inversion is far faster than JAX's sampler."""
    shape = (*rows.shape, probs.shape[1])

    def one_bin(left: jax.Array, given: Any) -> tuple[jax.Array, jax.Array]:
        count = _inverse_binomial(left, *given)
        return left - count, count

    def by_inversion() -> jax.Array:
        rest = jax.lax.cumsum(probs, 1, reverse=True)
        shares = jnp.where(rest > 0, probs / rest, 0).clip(0, 1)
        uniforms = jax.random.uniform(key, (shape[-1], *rows.shape))
        return jnp.moveaxis(jax.lax.scan(one_bin, rows, (shares.T, uniforms))[1], 0, -1)

    def by_rejection() -> jax.Array:
        # Versions of JAX disagree on what `multinomial` means by `shape`, so broadcast here.
        return jax.random.multinomial(key, rows, jnp.broadcast_to(probs, shape))

    return jax.lax.cond(largest(rows.max() > _MOST_INVERTED), by_rejection, by_inversion)


def _inverse_binomial(n: jax.Array, p: jax.Array, u: jax.Array) -> jax.Array:
    """A binomial draw from a uniform `u`, by counting the rarer outcome up from zero."""
    rarer = jnp.minimum(p, 1 - p)
    odds, first = rarer / (1 - rarer), jnp.exp(n * jnp.log1p(-rarer))

    def step(state: Any) -> Any:
        k, count, mass, u = state
        mass *= odds * (n - k) / (k + 1)
        return k + 1, count + ((u > 0) & (k < n)), mass, u - mass

    start = 0.0, jnp.zeros_like(n), first, u - first
    count = jax.lax.while_loop(lambda s: ((s[3] > 0) & (s[0] < n)).any(), step, start)[1]
    return jnp.where(p > 0.5, n - count, count)
