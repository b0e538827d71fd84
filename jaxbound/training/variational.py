"""The margin as a term in numpyro's variational objective."""

from collections.abc import Callable
from typing import Any

import jax
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.infer import ELBO, Trace_ELBO

from jaxbound.core import NON_NEGATIVE, Status, poison, whole_number
from jaxbound.distributions.mixture import mixture_of_draws


class MarginELBO(ELBO):
    """A loss for numpyro's `SVI`: -ELBO + weight × the margin of the posterior predictive.

    The predictive is a mixture over fresh draws from the guide, which must be reparameterised, as
    the automatic guides are. TV is convex, so few draws overstate the margin. The guide then no
    longer approximates the Bayesian posterior, but a posterior that is pulled toward the tasks.

    Args:
        likelihood: Maps one draw, a dict of the latent sites and parameters, to the distribution
            of an observation from a new task.
        margin: Maps a predictor to its margin, as the result of `prepare_margin` does.
        weight: The weight of the margin. The ELBO sums over rows, so scale it with their number.
        num_draws: The draws in the predictive.
        elbo: The ELBO to add it to. `Trace_ELBO()` by default.
    """

    def __init__(
        self,
        likelihood: Callable[[dict[str, Any]], Distribution],
        margin: Callable[[Distribution], jax.Array],
        *,
        weight: Any,
        num_draws: int = 32,
        elbo: ELBO | None = None,
    ):
        self.elbo = Trace_ELBO() if elbo is None else elbo
        super().__init__(self.elbo.num_particles)
        self.can_infer_discrete = self.elbo.can_infer_discrete
        self.likelihood, self.margin = likelihood, margin
        self.num_draws = whole_number("num_draws", num_draws)
        self.weight = poison(*NON_NEGATIVE.scalar("weight", weight, Status.INVALID_SETTING))

    def loss(
        self, rng_key: Any, param_map: Any, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The loss at these parameters."""
        elbo_key, draws_key = jax.random.split(rng_key)
        evidence = self.elbo.loss(elbo_key, param_map, model, guide, *args, **kwargs)
        return evidence + self._penalty(draws_key, param_map, guide, args, kwargs)

    def loss_with_mutable_state(
        self, rng_key: Any, param_map: Any, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The same, with the new values of the mutable sites."""
        elbo_key, draws_key = jax.random.split(rng_key)
        out = self.elbo.loss_with_mutable_state(elbo_key, param_map, model, guide, *args, **kwargs)
        penalty = self._penalty(draws_key, param_map, guide, args, kwargs)
        return {**out, "loss": out["loss"] + penalty}

    def _penalty(self, key: Any, params: Any, guide: Any, args: Any, kwargs: Any) -> Any:
        def component(key: jax.Array) -> Distribution:
            own = jax.tree.map(lambda leaf: leaf, params)  # Mutable sites are changed in place.
            seeded = handlers.substitute(handlers.seed(guide, key), data=own)
            sites = handlers.trace(seeded).get_trace(*args, **kwargs)
            kinds = ("sample", "deterministic")
            drawn = {name: site["value"] for name, site in sites.items() if site["type"] in kinds}
            return handlers.seed(self.likelihood, jax.random.fold_in(key, 2))(params | drawn)

        predictive = mixture_of_draws(component, jax.random.split(key, self.num_draws), None)
        return self.weight * self.margin(predictive)
