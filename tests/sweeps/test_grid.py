"""What a sweep computes, for grids and outputs as users write them."""

import contextlib
import enum
import functools
import itertools
import math
import threading
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbound as jb
from jaxbound.sweeps import chunks, keys, lanes
from jaxbound.sweeps.axes import read_grid
from jaxbound.sweeps.hosts import Hosts
from jaxbound.sweeps.programs import trace_grid

from . import jobs


def sweep(fn, grid, **options):
    return jb.sweep(fn, grid, **{"key": jax.random.key(0), "progress": False} | options)


def key_words(key, **_):
    return {"words": jax.random.key_data(key)}


def static_axes(fn, grid, static=()):
    place = next(iter(trace_grid(fn, read_grid(grid, 1), static)))
    return [name for name, position in zip(grid, place, strict=True) if position is not None]


def compilations():
    return mock.patch.object(chunks, "sharded_step", wraps=chunks.sharded_step)


def test_every_cell_matches_a_plain_call_with_its_key():
    def fn(key, n, mu, method):
        x = mu + jax.random.uniform(key, (n,))
        return {"estimate": {"a": jnp.mean, "b": jnp.max}[method](x), **key_words(key)}

    grid = {"n": [10, 100], "mu": [0.5, -1.0, 2.0], "method": ["a", "b"]}
    with compilations() as spy:
        result = sweep(fn, grid, replicates=3)
    assert spy.call_count == 4
    assert result["estimate"].dims == ("n", "mu", "method", "replicate")
    for *values, replicate in itertools.product(*grid.values(), range(3)):
        named = dict(zip(grid, values, strict=True))
        cell = result.sel(named | {"replicate": replicate})
        plain = fn(jax.random.wrap_key_data(cell["words"].values), **named)
        np.testing.assert_allclose(cell["estimate"], plain["estimate"], atol=1e-6)


def test_a_long_integer_axis_compiles_once_and_is_cached():
    def fn(key, k, j):
        return {"x": 3 * k + j}

    with compilations() as spy:
        result = sweep(fn, {"k": range(5000), "j": [0, 1]})
        sweep(fn, {"k": range(1, 5001), "j": [5, 7]}, key=jax.random.key(1))
    assert spy.call_count == 1
    np.testing.assert_array_equal(result["x"][..., 0], 3 * np.arange(5000)[:, None] + [0, 1])


@pytest.mark.parametrize(
    ("body", "static"),
    [
        (lambda n, k, x: n * k + x, []),
        (lambda n, k, x: jnp.zeros(n).sum() + k * x, ["n"]),
        (lambda n, k, x: jnp.zeros((n, k)).sum(), ["n", "k"]),
        (lambda n, k, x: jnp.zeros(n).sum() + k.astype(float) + x[None], ["n"]),
        (lambda n, k, x: jnp.zeros((n, k)).sum() + 1 / (x - 0.5), ["n", "k"]),
        (lambda n, k, x: jax.jit(jnp.eye, static_argnums=0)(n).sum() * k, ["n"]),
        (lambda n, k, x: math.sqrt(x) + n, ["x"]),
        (lambda n, k, x: np.log(x) + n, ["x"]),
        (lambda n, k, x: {2: 0.1, 3: 0.2}[n] * k, ["n"]),
        (lambda n, k, x: k if n == 2 or x > 1 else 0, ["n", "x"]),
        (lambda n, k, x: jax.lax.fori_loop(0, k, lambda i, y: y * n, x), []),
        (lambda n, k, x: 1 / k**9, ["k"]),
        (lambda n, k, x: 0.5 * 2**k, ["k"]),
        (lambda n, k, x: 0.5 * (1 << k), ["k"]),
        (lambda n, k, x: 10**-n, ["n"]),
        (lambda n, k, x: 2.0**k + k**2 + (k // 2) * (k % 3), []),
        (lambda n, k, x: round(x * 1000) ** 2 + jnp.quantile(jnp.arange(9.0), x / 2), []),
        (lambda n, k, x: x * jnp.prod(jnp.arange(1, 13)) + (2 ** jnp.arange(5)).sum(), []),
        (lambda n, k, x: (jnp.ceil(jnp.log2(n)) + jax.lax.erfc(x)).astype(int), []),
        (lambda n, k, x: jnp.where(jnp.arange(50_000) < k, jnp.arange(50_000), 0).sum(), []),
        (lambda n, k, x: x * ((jnp.arange(10) * 1103515245) & 255).sum(), []),
        (lambda n, k, x: 1.0 * round(x * 100_000) ** 2, ["x"]),
        (lambda n, k, x: 1.0 * round(200 / x**9) ** 2, ["x"]),
    ],
)
def test_only_the_axes_that_must_be_static_are(body, static):
    grid = {"n": [2, 3], "k": [1, 2, 40], "x": [0.5, 1.5]}
    assert static_axes(lambda key, **cell: {"y": body(**cell)}, grid) == static


def test_integers_never_wrap_round():
    result = sweep(lambda key, n: {"x": 1 / (n * (n - 1))}, {"n": [10, 100_000]})
    np.testing.assert_allclose(result["x"][:, 0], [1 / 90, 1 / 9_999_900_000], rtol=1e-6)
    result = sweep(lambda key, n: {"x": n / 2}, {"n": [2**40]})
    assert result["x"].item() == 2**39
    rows = {"a": np.array([[100_000, 100_000], [2, 3]])}
    result = sweep(lambda key, a: {"x": 1.0 * (a[0] * a[1])}, rows)
    np.testing.assert_allclose(result["x"][:, 0], [1e10, 6], rtol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        lambda n: np.prod([n, n]),
        lambda n: [np.int64(n) ** 2, 1],
        lambda n: 1.0 * jnp.prod(jnp.array([n, n])),
        lambda n: 1.0 * jax.jit(lambda n: n * n)(n),
    ],
)
def test_integers_that_cannot_fit_are_refused(body):
    with pytest.raises(OverflowError, match="int32"):
        sweep(lambda key, n: {"x": body(n)}, {"n": [100_000]})


def test_static_forces_plain_values():
    result = sweep(lambda key, n: {"x": isinstance(n, int)}, {"n": np.arange(2)}, static="n")
    assert result["x"].all()


def test_changed_globals_are_not_stale():
    state = {"scale": 1.0, "data": np.zeros(3)}

    def fn(key):
        return {"x": state["scale"] + jax.jit(lambda: jnp.sum(state["data"]))()}

    assert sweep(fn, {})["x"].item() == 1
    state["scale"] = 2.0
    assert sweep(fn, {})["x"].item() == 2
    state["data"] = np.ones(3)
    assert sweep(fn, {})["x"].item() == 5


def test_returned_constants_and_sampler_settings_are_not_stale():
    data = np.zeros(3, np.float32)

    def fn(key):
        return {"data": data.copy(), "u": jax.random.uniform(key, (2,))}

    first = sweep(fn, {})
    data += 1
    assert sweep(fn, {})["data"].sum() == 3
    with jax.threefry_partitionable(False):
        assert (sweep(fn, {})["u"] != first["u"]).all()


def test_keys_follow_the_cell_and_not_its_place():
    small = sweep(key_words, {"a": [1, 2], "b": [0.1, 0.2]}, replicates=2)
    large = sweep(key_words, {"b": [0.3, 0.2, 0.1], "a": [2, 7, 1]}, replicates=5, memory=1)
    same_cells = large.sel(a=[1, 2], b=[0.1, 0.2], replicate=[0, 1]).transpose("a", "b", ...)
    xr.testing.assert_identical(small, same_cells)
    for options in ({"static": ["a"]}, {"key": jax.random.PRNGKey(0)}):
        again = sweep(key_words, {"a": [1, 2], "b": [0.1, 0.2]}, replicates=2, **options)
        xr.testing.assert_identical(small, again)


def test_keys_are_distinct_and_their_draws_independent():
    def fn(key, a, b):
        return {"u": jax.random.uniform(key), **key_words(key)}

    grid = {"a": range(40), "b": range(40)}
    seeds = [jax.random.key(0), jax.random.key(1), jax.random.key(0, impl="rbg")]
    runs = xr.concat([sweep(fn, grid, replicates=20, key=seed) for seed in seeds], "seed")
    assert np.unique(runs["words"].values.view(np.uint64)).size == runs["u"].size
    u = runs["u"].values
    assert scipy.stats.kstest(u.ravel(), "uniform").pvalue > 1e-3
    for axis in range(4):
        assert abs(np.corrcoef(u.ravel(), np.roll(u, 1, axis).ravel())[0, 1]) < 4 / u.size**0.5


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers() | st.floats(allow_nan=False) | st.text() | st.none(), unique=True))
def test_a_values_bits_ignore_its_neighbours(values):
    def bits(values):
        with np.errstate(over="ignore"):
            return keys.axis_bits([0, 0], read_grid({"x": values}, 1)[0]).tolist()

    together = bits([*values, ()])[:-1]
    assert together == [bits([value])[0] for value in values]
    assert len(set(map(tuple, together))) == len(values)


def test_containers_give_the_same_results():
    def fn(key, k, x):
        return {"y": k * x + jax.random.uniform(key)}

    k, x = [1, 2, 3], [0.1, 250.0]
    expected = sweep(fn, {"k": k, "x": x})["y"].values
    holders = [tuple, iter, np.array, jnp.array, pd.Index, xr.DataArray, pd.array, pd.Categorical]
    holders += [lambda v: pd.Series(v, index=v[::-1]), lambda v: list(np.float32(v))]
    for hold in holders:
        np.testing.assert_array_equal(sweep(fn, {"k": hold(k), "x": hold(x)})["y"], expected)
    for other in (range(1, 4), np.array(k, np.uint8), np.array(k, np.uint64)):
        np.testing.assert_array_equal(sweep(fn, {"k": other, "x": x})["y"], expected)


def test_float64_coordinates_stay_exact():
    values = np.array([0.1, 0.1 + 1e-12, 1 / 3])
    result = sweep(key_words, {"x": values})
    np.testing.assert_array_equal(result["x"].values, values, strict=True)
    assert len(np.unique(result["words"], axis=0)) == 3
    with jax.enable_x64():
        result = sweep(lambda key, x, k: {"y": x * k}, {"x": values, "k": [2**40]})
    np.testing.assert_array_equal(result["y"].values.ravel(), values * 2**40, strict=True)


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([True, False], [True, False]),
        (["a", None], ["a", None]),
        ([None, 2, 0.5], [None, 2, 0.5]),
        ([(2, 3), (4, 5)], [(2, 3), (4, 5)]),
        ([[8], [8, 8]], [(8,), (8, 8)]),
        (pd.Series(["b", "a"], dtype="category"), ["b", "a"]),
        ([jnp.sin, Colour.RED], ["sin", "Colour.RED"]),
        ([lambda: 0, lambda: 1], ["<lambda> 0", "<lambda> 1"]),
        ([(lambda: 0,), (lambda: 1,)], ["('<lambda>',) 0", "('<lambda>',) 1"]),
        (list(jax.random.wrap_key_data(np.uint32([[0, 1], [0, 2]]))), [(0, 1), (0, 2)]),
        ({"wide": dist.Normal(0, 9), "none": None}, ["wide", "none"]),
    ],
)
def test_other_values_arrive_as_they_are_and_are_stored(values, labels, tmp_path):
    items = list(values.values() if isinstance(values, dict) else values)

    def fn(key, v):
        return {"i": [item is v for item in items].index(True)}

    result = sweep(fn, {"v": values}, path=tmp_path)
    assert result["v"].values.tolist() == labels
    assert [result["i"].sel(v=label).item() for label in labels] == list(range(len(items)))
    assert jb.load_sweep(tmp_path)["v"].values.tolist() == labels


def test_rows_of_a_matrix_are_traced():
    with compilations() as spy:
        result = sweep(lambda key, w: {"s": w.sum()}, {"w": np.arange(6.0).reshape(3, 2)})
    assert spy.call_count == 1
    assert result["s"].sel(w=(2.0, 3.0)).item() == 5


class Pair(NamedTuple):
    value: float
    stderr: float


def test_outputs_keep_their_shapes_types_and_order():
    def fn(key, x):
        return {
            "z": jnp.full((2, 3), x),
            "count": 7,
            "flag": x > 1,
            "half": x.astype(jnp.bfloat16),
            "list": [x, 2 * x],
            "tv": Pair(x, 0.5),
            "log": jnp.log(x - 1),
        }

    result = sweep(fn, {"x": [0.5, 2.0]})
    assert list(result) == ["z", "count", "flag", "half", "list", "tv.value", "tv.stderr", "log"]
    assert result["z"].sizes == {"x": 2, "replicate": 1, "z_dim_0": 2, "z_dim_1": 3}
    assert [result[name].dtype for name in ("count", "flag", "half")] == ["i4", bool, "f4"]
    np.testing.assert_array_equal(result["list"][:, 0], [[0.5, 1], [2, 4]])
    np.testing.assert_array_equal(result["log"][:, 0], [np.nan, 0])


def test_outputs_whose_length_changes_are_padded():
    result = sweep(lambda key, n: {"i": jnp.arange(n)}, {"n": [1, 3]})
    np.testing.assert_array_equal(result["i"][:, 0], [[0, np.nan, np.nan], [0, 1, 2]])


def test_numpyro_works_inside():
    def fn(key, mu):
        return {"p": dist.Normal(mu, 2.0).log_prob(0.0), "x": dist.Normal(mu, 1e-9).sample(key)}

    result = sweep(fn, {"mu": [1.0, 2.0]}).squeeze()
    np.testing.assert_allclose(result["p"], scipy.stats.norm.logpdf(0, [1, 2], 2), rtol=1e-6)
    np.testing.assert_allclose(result["x"], [1, 2])


@pytest.mark.parametrize("live_arrays", [chunks.LIVE_ARRAYS, 0.1])
def test_chunks_fit_the_budget_even_if_the_first_guess_is_wrong(live_arrays, monkeypatch):
    monkeypatch.setattr(chunks, "LIVE_ARRAYS", live_arrays)
    (program,) = trace_grid(
        lambda key: {"x": jnp.sort(jax.random.uniform(key, (1000,)))[0]}, [], ()
    ).values()
    step, width, _ = chunks._compile(program, (100_000,), (), Hosts(None).mesh, 2**20)
    assert width > 1
    assert 2**17 < step.memory_analysis().temp_size_in_bytes <= 2**20


def test_an_array_that_is_fused_away_does_not_narrow_a_long_sweep():
    def gap(key):
        return {"x": abs(jnp.arange(512.0)[:, None] - jax.random.uniform(key, (64,))).max()}

    (program,) = trace_grid(gap, [], ()).values()
    with compilations() as spy:
        step, _, _ = chunks._compile(program, (2**17,), (), Hosts(None).mesh, None)
    assert spy.call_args.args[-1] == chunks.NARROW
    assert step.memory_analysis().temp_size_in_bytes < 2**25


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("failing", [None, 0, 4])
def test_lanes_keep_the_order_and_all_that_came_before_a_failure(width, failing):
    def launch(job):
        if job == failing:
            raise RuntimeError("lost")
        return lambda: job

    found = []
    with contextlib.nullcontext() if failing is None else pytest.raises(RuntimeError, match="lost"):
        found.extend(lanes.in_order(launch, range(9), width))
    assert found == list(range(9 if failing is None else failing))


def test_lanes_overlap():
    together = threading.Barrier(3, timeout=300)
    assert sorted(lanes.in_order(lambda job: together.wait, range(3), 3)) == [0, 1, 2]


def test_callbacks_and_large_chunks_never_overlap(monkeypatch):
    def count(fn, memory=None):
        (program,) = trace_grid(fn, [], ()).values()
        return chunks._compile(program, (64,), (), Hosts(jax.devices()[:1]).mesh, memory)[2]

    def noisy(key):
        jax.debug.callback(lambda: None)
        return key_words(key)

    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4), raising=False)
    assert count(key_words) == 4
    assert count(noisy) == count(key_words, memory=2**30) == count(key_words, memory=1) == 1


def test_a_step_lowers_for_cuda():
    (program,) = trace_grid(jobs.awkward, read_grid(jobs.GRID, 5), ()).values()
    step, arguments = chunks.sharded_step(program, (1, 7, 3, 5), (1, 2), Hosts(None).mesh, 2, 16)
    assert jax.export.export(step, platforms=["cuda"])(*arguments).platforms == ("cuda",)


def test_the_progress_bar_counts_every_cell(capsys, monkeypatch):
    import tqdm.auto

    bar = tqdm.auto.tqdm
    monkeypatch.setattr(tqdm.auto, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    sweep(key_words, {}, replicates=101)
    assert capsys.readouterr().err == ""
    sweep(key_words, {}, replicates=101, progress=True)
    assert "101/101" in capsys.readouterr().err


def returning(value):
    return lambda key, **_: value


@pytest.mark.parametrize(
    ("fn", "grid", "options", "message"),
    [
        (None, {}, {}, "fn must be a function"),
        (key_words, [1, 2], {}, "grid must be a dict"),
        (key_words, {1: [1]}, {}, "name must be"),
        (key_words, {"x": []}, {}, "'x' has no values"),
        (key_words, {"x": "ab"}, {}, r"write \['ab'\]"),
        (key_words, {"x": 3}, {}, r"write \[3\]"),
        (key_words, {"x": {1, 2}}, {}, "no order"),
        (key_words, {"x": [1, 1.0]}, {}, "more than once"),
        (key_words, {"x": ["a", "a"]}, {}, "'a' more than once"),
        (key_words, {"x": np.array([np.nan, 1, np.nan])}, {}, "nan more than once"),
        (key_words, {"x": range(10**12)}, {}, "the limit is"),
        (key_words, {"replicate": [1]}, {}, "'replicate' names both"),
        (key_words, {"words": [1]}, {}, "an axis and an output"),
        (key_words, {"words_dim_0": [1]}, {}, "a dimension of output"),
        (key_words, {}, {"key": 0}, "one JAX random key"),
        (key_words, {}, {"replicates": 0}, "replicates must be"),
        (key_words, {}, {"memory": "1GB"}, "memory must be"),
        (key_words, {}, {"devices": []}, "devices must be"),
        (key_words, {}, {"static": ["n"]}, "static names 'n'"),
        (key_words, {}, {"path": ""}, "path must name a folder"),
        (returning(1.0), {}, {}, "must return a dict"),
        (returning({}), {}, {}, "at least one array"),
        (returning({"x": "text"}), {}, {}, "'x' must be an array"),
        (returning({"a.b": 1, "a": {"b": 2}}), {}, {}, "two outputs named"),
        (returning({"x": np.zeros(10**5)}), {}, {"replicates": 10**9}, "GiB of memory"),
        (lambda key: {"k": key}, {}, {}, "random key"),
        (lambda key, m: {m: 1}, {"m": ["a", "b"]}, {}, "same names.*m='b'"),
        (lambda key, x: {"y": math.exp(x)}, {"x": range(10**5)}, {}, "100,000 compilations"),
    ],
)
def test_bad_input_is_named(fn, grid, options, message):
    with pytest.raises(ValueError, match=message):
        sweep(fn, grid, **options)


def test_a_fault_in_fn_is_raised_as_it_is_with_its_cell():
    with pytest.raises(ZeroDivisionError, match=r"fn\(n=0\)"):
        sweep(lambda key, n: {"x": jnp.zeros(n).sum() + 1 / n}, {"n": [1, 0]})
    with pytest.raises(KeyError, match="typo"):
        sweep(lambda key, n, x: {"y": x[None] * jnp.ones(n) * {}["typo"]}, {"n": [1], "x": [0.5]})


def test_a_sweep_inside_a_transformation_is_refused():
    with pytest.raises(ValueError, match="inside jit"):
        jax.jit(functools.partial(sweep, key_words, {}))(key=jax.random.key(0))
    with pytest.raises(ValueError, match="inside jit"):
        jax.grad(lambda y: sweep(lambda key, x: {"z": x * y}, {"x": [1.0]}))(1.0)
