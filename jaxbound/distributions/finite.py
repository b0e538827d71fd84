"""Laws on finitely many points."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import result
from jaxbound.core.gradients import safe_log
from jaxbound.distributions.law import ATOM, Law, Traits, all_of_row


@result
class Table(Law):
    """A law on 0, 1, ..., C - 1. It keeps both forms: logs for tails, probabilities for zeros."""

    probs: jax.Array
    log_probs: jax.Array

    @staticmethod
    def from_probs(probs: jax.Array) -> "Table":
        probs = normalised(probs)
        return Table(Table._traits(probs), probs, safe_log(probs))

    @staticmethod
    def from_logits(logits: jax.Array) -> "Table":
        log_probs = jax.nn.log_softmax(logits)
        return Table(Table._traits(logits), jnp.exp(log_probs), log_probs)

    @staticmethod
    def of_coin(probs: Sequence[jax.Array], log_probs: Sequence[jax.Array]) -> "Table":
        """A Bernoulli law, from the chances of 0 and of 1, and their logs."""
        columns = jnp.stack(probs, -1), jnp.stack(log_probs, -1)
        return Table(Table._traits(columns[0]), *columns)

    @staticmethod
    def _traits(values: jax.Array) -> Traits:
        return Traits((), frozenset([ATOM]), uniforms=1, integers=True, atoms=values.shape[-1])

    def log_density(self, x: jax.Array, kind: Any) -> jax.Array:
        index = jnp.clip(x, 0, len(self.probs) - 1).astype(jnp.int32)
        logs = self.log_probs  # A selection is vectorised, and a gather is not.
        found = jnp.where(index == 0, logs[0], logs[-1]) if len(logs) <= 2 else logs[index]
        return self._of_kind(kind, jnp.where(index == x, found, -jnp.inf))

    def draw(self, uniforms: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._tagged(pick(self.probs, uniforms[0]))

    def valid(self) -> jax.Array:
        return jnp.isfinite(sum_outcomes(lambda p: p, self.probs))

    def hull(self) -> tuple[jax.Array, jax.Array]:
        return jnp.array(0.0), jnp.array(len(self.probs) - 1.0)

    def atoms(self) -> tuple[jax.Array, jax.Array]:
        return jnp.arange(len(self.probs), dtype=float), self.probs


@result
class Point(Law):
    """All mass at one point."""

    at: jax.Array
    log_mass: jax.Array

    def log_density(self, x: jax.Array, kind: Any) -> jax.Array:
        return self._of_kind(kind, jnp.where(all_of_row(x == self.at), 0.0, -jnp.inf))

    def draw(self, uniforms: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._tagged(self.at)

    def valid(self) -> jax.Array:
        return jnp.isfinite(self.at).all() & (self.log_mass == 0)

    def hull(self) -> tuple[jax.Array, jax.Array]:
        return self.at, self.at

    def atoms(self) -> tuple[jax.Array, jax.Array]:
        return self.at[None], jnp.ones(1)


def normalised(weights: jax.Array, axis: int = -1) -> jax.Array:
    """`weights` scaled to sum to one, or NaN if any is negative, even when all of them are."""
    valid = (weights >= 0).all(axis, keepdims=True)
    return weights / jnp.where(valid, weights.sum(axis, keepdims=True), jnp.nan)


def sum_outcomes(term: Callable[..., jax.Array], *columns: jax.Array) -> jax.Array:
    """Σ `term` over one table's outcomes. Two are written out, so that a batch is vectorised."""
    if columns[0].shape != (2,):
        return term(*columns).sum()
    return term(*(c[0] for c in columns)) + term(*(c[1] for c in columns))


def pick(weights: jax.Array, uniform: jax.Array) -> jax.Array:
    """The index that `uniform` falls on when the weights are laid end to end."""
    ends = jnp.cumsum(weights)
    goal, ends = uniform * ends[-1], ends[:-1]
    if len(ends) < 16:
        return (ends < goal).sum(dtype=jnp.int32)
    # Find it bit by bit, which is twice as fast as `searchsorted`.
    bits = len(ends).bit_length()
    ends = jnp.pad(ends, (1, 2**bits - len(ends) - 1), constant_values=jnp.inf)

    def halve(index: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(ends[index + bit] < goal, index + bit, index), None

    steps = jnp.asarray(2 ** np.arange(bits)[::-1], jnp.uint32)
    return jax.lax.scan(halve, jnp.uint32(0), steps)[0].astype(jnp.int32)
