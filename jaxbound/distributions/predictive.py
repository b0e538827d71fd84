"""Posterior predictives: the mixture of a likelihood over parameter draws."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpyro.distributions import Distribution

from jaxbound.distributions.mixture import Mixture, mixture_of_draws


def predictive(likelihood: Callable[[Any], Distribution], draws: Any) -> Mixture:
    """The posterior predictive (1/S) Σₛ likelihood(drawₛ).

    Args:
        likelihood: Maps one draw, a dict of arrays, to the distribution of an observation.
        draws: A dict of arrays whose leading axis indexes the S draws, or an `MCMC` that has run.

    Example:
        >>> draws = {"mean": jnp.array([-0.1, 0.0, 0.2])}
        >>> p = jb.predictive(lambda draw: dist.Normal(draw["mean"], 1.0), draws)
    """
    return mixture_of_draws(likelihood, as_draws(draws), None)


def as_draws(draws: Any) -> Any:
    """Posterior draws as a pytree of arrays that share a leading axis."""
    if hasattr(draws, "get_samples"):
        draws = draws.get_samples()
    if hasattr(draws, "keys"):  # A dict or a data frame, whose columns may be lists.
        columns = ((name, draws[name]) for name in draws)
        draws = {
            k: v if isinstance(v, dict) else jnp.asarray(getattr(v, "values", v))
            for k, v in columns
        }
    lengths = {
        jax.tree_util.keystr(path): jnp.shape(leaf)[:1]
        for path, leaf in jax.tree.leaves_with_path(draws)
    }
    if len(set(lengths.values())) != 1 or set(lengths.values()) & {(), (0,)}:
        raise ValueError(
            f"draws must share one non-empty leading axis, but they start with {lengths}."
        )
    return draws
