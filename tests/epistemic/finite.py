"""Categorical tasks, and their distances by plain NumPy."""

import itertools

import numpy as np
import numpyro.distributions as dist

import jaxbound as jb


def categorical(probs):
    return dist.CategoricalProbs(probs, validate_args=False)


def tasks(probs, weights=None, **options):
    return jb.Tasks(categorical(probs), weights, **options)


def tv(p, q):
    return np.abs(np.asarray(p, float) - q).sum(-1) / 2


def variability(probs, weights):
    """V, by trying every set."""
    sets = np.array(list(itertools.product([0, 1], repeat=probs.shape[1])))
    return (weights @ ((probs - weights @ probs) @ sets.T) ** 2).max()
