"""A mixture as a law."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbound.core import result, static
from jaxbound.core.gradients import graft, hold_if, safe_log
from jaxbound.distributions.finite import Table, normalised, pick
from jaxbound.distributions.forms import elliptical, elliptical_name, with_form, within_range
from jaxbound.distributions.kernels import log_add, map_blocks, summed_blocks
from jaxbound.distributions.law import Law, Traits, each, take
from jaxbound.distributions.mixing import Form, log_mix, split_weights
from jaxbound.distributions.wrappers import Image


@result
class Blend(Law):
    """Stacks of components, one stack for each family, and weights that run through all of them.

    `dtype` is the precision of the K × N exponentials, and of normal and Student-t terms.
    With `summed`, only the sum of `log_density` over points has the right derivatives.
    """

    stacks: tuple[Law, ...]
    weights: jax.Array
    sizes: tuple[int, ...] = static()
    dtype: str = static()
    summed: bool = static()

    @staticmethod
    def of(stacks: list[Law], sizes: list[int], weights: jax.Array, dtype: str) -> "Blend":
        parts = [stack.traits for stack in stacks]
        if len(shapes := {part.event_shape for part in parts}) > 1:
            raise ValueError(f"Components must share an event shape, but have {sorted(shapes)}.")
        counts = [part.atoms and part.atoms * size for part, size in zip(parts, sizes, strict=True)]
        traits = Traits(
            event_shape=parts[0].event_shape,
            kinds=frozenset().union(*(part.kinds for part in parts)),
            uniforms=1 + max(part.uniforms for part in parts),
            quasi=all(part.quasi for part in parts),
            bounded=any(part.bounded for part in parts),
            moving=any(part.moving for part in parts),
            rectangular=all(part.rectangular for part in parts),
            kinked=any(part.kinked for part in parts),
            integers=all(part.integers for part in parts),
            lattice=any(part.lattice for part in parts),
            atoms=None if None in counts else sum(count or 0 for count in counts),
            refusal=max(part.refusal for part in parts),
        )
        return Blend(traits, tuple(stacks), normalised(weights), tuple(sizes), dtype, False)

    def parts(self) -> list[tuple[Law, jax.Array]]:
        """Each stack with its weights."""
        shares = jnp.split(self.weights, np.cumsum(self.sizes)[:-1], axis=-1)
        return list(zip(self.stacks, shares, strict=True))

    def simplified(self) -> Law:
        """A mixture of tables is a table, which costs nothing more for each point."""
        tables = [stack for stack in self.stacks if isinstance(stack, Table)]
        if len(tables) < len(self.stacks) or len({t.probs.shape[-1] for t in tables}) > 1:
            return self
        probs = jnp.concatenate([table.probs for table in tables], -2)
        logs = jnp.concatenate([table.log_probs for table in tables], -2)
        # The components came first in the user's arrays, so this undoes a transpose.
        probs, logs, weights = (
            jnp.moveaxis(a, -2, 0) for a in (probs, logs, self.weights[..., None])
        )
        peak = jax.lax.stop_gradient((logs + jnp.log(weights)).max(0))
        peak = jnp.where(jnp.isfinite(peak), peak, 0)
        scaled = (weights * jnp.exp(jnp.minimum(logs - peak, 700))).sum(0)
        return Table(tables[0].traits, (weights * probs).sum(0), peak + safe_log(scaled))

    def log_density(self, x: jax.Array, kind: Any) -> jax.Array:
        if len(self.stacks) == 1:
            return self._mix(self.stacks[0], self.weights, x, kind)
        # A stack with no weight has Σ wₖ pₖ = S(1 + w) - S(1), where S(w) is that sum. So it adds
        # nothing but the derivatives of S(1 + w) in its weights.
        empty = jnp.stack([weights.sum() == 0 for _, weights in self.parts()])[:, None]
        rows = []
        for (stack, weights), (held,) in zip(self.parts(), empty, strict=True):
            stack, points = hold_if(held, (stack, x))
            rows.append(self._mix(stack, weights + held, points, kind))
        logs = jnp.stack(rows)
        out = log_add(jnp.where(empty, -jnp.inf, logs))
        gaps = jax.lax.stop_gradient(logs) - out
        shares = jnp.exp(jnp.where(empty & jnp.isfinite(gaps), jnp.minimum(gaps, 40), -jnp.inf))
        growth = jnp.expm1(graft(jnp.zeros_like(logs), logs))
        return graft(out, jnp.log1p((shares * growth).sum(0)) + out)

    def _mix(self, stack: Law, weights: jax.Array, x: jax.Array, kind: Any) -> jax.Array:
        """log Σₖ wₖ pₖ(x) over one stack."""
        if isinstance(stack, Image) and not jax.tree.leaves(stack.bijection):
            # A bijection with no parameters is shared, so it can come after the mixing.
            base = Blend.of([stack.base], [len(weights)], weights, self.dtype)
            image = dataclasses.replace(stack, base=base)
            return image.log_density(x, kind) + jnp.log(weights.sum())
        near, a, b = within_range(stack, weights, x, self.dtype)
        rows = (near, None if isinstance(kind, int) else kind), a, b
        offsets, presence = split_weights(weights)

        def block(numbers: tuple[Form, jax.Array], rows: Any) -> jax.Array:
            points, a, b = rows
            out = log_mix(*numbers, points, self.dtype)
            return out if a is None else a + b * out

        def use(form: Form) -> jax.Array:
            if self.summed:
                return summed_blocks(block, form.cost, (form, presence), rows)
            return map_blocks(functools.partial(block, (form, presence)), rows, form.cost)

        return with_form(stack, offsets, kind, self.dtype, use, summed=self.summed)

    def reduce_components(
        self, reduce: Callable[[Callable[[Any], jax.Array], int], jax.Array], kind: Any
    ) -> jax.Array:
        """Joins `reduce(log_densities, cost)`, which has a row for each component, over the stacks.

        `log_densities((x, kinds))` is components × points, and one point takes `cost` entries.
        """

        def use(form: Form) -> jax.Array:
            return reduce(form.log_densities, form.cost)

        def rows(stack: Law, size: int) -> jax.Array:
            return with_form(stack, jnp.zeros(size), kind, self.dtype, use)

        return jnp.concatenate(list(map(rows, self.stacks, self.sizes)))

    def draw(self, uniforms: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        index, drawn = pick(self.weights, uniforms[0]), None
        for stack, size in zip(self.stacks, self.sizes, strict=True):
            law = take(stack, jnp.clip(index, 0, size - 1))
            point = law.draw(uniforms[1 : 1 + stack.traits.uniforms], key)
            drawn = jax.tree.map(functools.partial(jnp.where, index >= 0), point, drawn or point)
            index -= size
        return drawn  # type: ignore[return-value]

    def valid(self) -> jax.Array:
        return jnp.isfinite(self.weights).all() & self._gather("valid").all()

    def hull(self) -> tuple[jax.Array, jax.Array]:
        low, high = self._gather("hull")
        return low.min(0), high.max(0)

    def edges(self) -> tuple[jax.Array, jax.Array]:
        # The members of a stack whose ends do not move all have the same ends.
        stacks = [s if s.traits.moving else take(s, slice(1)) for s in self.stacks]
        return self._pool([each(stack, "edges") for stack in stacks])

    def landmarks(self) -> tuple[jax.Array, jax.Array]:
        return self._pool([each(stack, "landmarks") for stack in self.stacks])

    def atoms(self) -> tuple[jax.Array, jax.Array]:
        listed = [(each(stack, "atoms"), weights) for stack, weights in self.parts()]
        return self._pool([(x, masses * weights[:, None]) for (x, masses), weights in listed])

    def cdf(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array) -> jax.Array:
            parts = [w @ jax.vmap(lambda law: law.cdf(x))(stack) for stack, w in self.parts()]
            return jnp.stack(parts).sum(0)

        return map_blocks(block, x, len(self.weights))

    def _gather(self, method: str) -> Any:
        values = [each(stack, method) for stack in self.stacks]
        return jax.tree.map(lambda *rows: jnp.concatenate(rows), *values)

    @staticmethod
    def _pool(values: list[Any]) -> Any:
        """Joins lists that are held for each component into one list."""
        return jax.tree.map(
            lambda *rows: jnp.concatenate([jax.lax.collapse(row, 0, 2) for row in rows]), *values
        )


class Normals(NamedTuple):
    """K normal components in d dimensions: x = loc + factor · z, for a standard normal z."""

    weights: jax.Array  # K
    loc: jax.Array  # K × d
    factor: jax.Array  # K × d where it is diagonal, and otherwise K × d × d


def made_of_normals(law: Law) -> bool:
    """Whether `law`, or each law of a batch, is a normal or a mixture of one stack of normals."""
    return elliptical_name(_only_stack(law)).endswith("Normal")


def as_normals(law: Law) -> Normals:
    """The components of a law that is `made_of_normals`."""
    weights = law.weights if isinstance(law, Blend) else jnp.ones(1)
    return Normals(weights, *elliptical(_only_stack(law), len(weights))[:2])  # type: ignore[index]


def _only_stack(law: Law) -> Law:
    return law.stacks[0] if isinstance(law, Blend) and len(law.stacks) == 1 else law
