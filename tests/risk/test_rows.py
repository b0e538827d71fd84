"""Choosing rows inside a compiled program."""

import jax
import numpy as np
from scipy.stats import chisquare

from jaxbound.optimize.rows import at_most, shuffled


def test_every_order_is_equally_likely():
    keys = jax.random.split(jax.random.key(0), 4800)
    orders = jax.jit(jax.vmap(lambda key: shuffled(key, 4)))(keys)
    assert (np.sort(orders) == np.arange(4)).all()
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and chisquare(counts).pvalue > 0.01


def test_all_chosen_rows_are_kept_if_they_fit_and_else_an_even_spread():
    pick = jax.jit(at_most, static_argnums=0)
    for chosen, expected in (([], []), ([1, 5, 11], [1, 5, 11]), (range(4, 12), [4, 6, 8, 10])):
        rows, used = pick(4, np.isin(np.arange(12), chosen))
        assert np.asarray(rows)[used].tolist() == expected
