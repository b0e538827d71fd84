"""A cell's random key, from the seed, its axes' names and values, and its replicate number.

Each value of each axis gets 64 pseudo-random bits. A cell's key is the XOR of its values' bits,
folded with the replicate number. Positions play no part, so a grid can grow or be reordered.

A stored sweep resumes with these keys: changing them needs a new store format version.
"""

import hashlib
import json
from typing import Any

import jax
import numpy as np

from jaxbound.core.checks import GENERATOR
from jaxbound.sweeps.axes import Axis


def seed_bits(seed: list[int]) -> np.ndarray:
    """The two words that every cell starts from."""
    return _words(_hash(seed))


def axis_bits(seed: list[int], axis: Axis) -> np.ndarray:
    """Two words for each value of `axis`."""
    if axis.labels.dtype.kind in "if":
        codes = _number_codes(axis.labels)
    else:
        codes = np.concatenate([_label_code(label) for label in axis.labels.tolist()])
    return _words(_mix(_mix(codes) ^ _hash([seed, axis.name])))


def cell_key(bits: jax.Array, replicate: jax.Array) -> jax.Array:
    """The key of one replicate of the cell whose words XOR to `bits`."""
    return jax.random.fold_in(jax.random.wrap_key_data(bits, impl=GENERATOR), replicate)


def _label_code(label: Any) -> np.ndarray:
    if type(label) is float or (type(label) is int and abs(label) < 2**63):
        return _number_codes(np.array([label]))
    return _hash(label)


def _number_codes(numbers: np.ndarray) -> np.ndarray:
    """64 bits for each number, the same however it is held: 2 or 2.0, 0.1 in float32 or float64."""
    wide = numbers.astype(np.float64)
    if numbers.dtype == np.float32:
        with np.errstate(all="ignore"):
            digits = 5 - np.floor(np.log10(abs(wide)))
            up, down = 10 ** np.maximum(digits, 0), 10 ** np.maximum(-digits, 0)
            as_typed = np.round(wide * up / down) * down / up
            wide = np.where(as_typed.astype(np.float32) == numbers, as_typed, wide)
    codes = np.where(np.isnan(wide), np.nan, wide + 0.0).view(np.uint64)  # One NaN, one zero.
    if numbers.dtype.kind == "i":
        return np.where(abs(wide) < 2**53, codes, _mix(numbers.astype(np.uint64)))
    return codes


def _hash(plain: Any) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(json.dumps(plain).encode()).digest()[:8], "<u8")


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a bijection in which each bit moves every other."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _words(x: np.ndarray) -> np.ndarray:
    return x.astype("<u8", copy=False).view("<u4").reshape(-1, 2)
