"""The store keeps what is finished, refuses what is foreign, and opens in every later release."""

import concurrent.futures
import errno
import functools
import json
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxbound as jb
from jaxbound.sweeps.results import Results

# Written by the first release. Never regenerate it: add a folder for each new version.
VERSION_1 = Path(__file__).parent / "store_v1"
VERSION_1_GRID = {"x": [0.1, np.inf], "k": range(2), "tag": ["é"], "shape": [None, (2, 3)]}


def version_1(key, x, k, tag, shape):
    return {"y": x * (k + 1), "plain": shape is None, "words": jax.random.key_data(key)}


def draw(key, mu, scale=1):
    u = jax.random.uniform(key, (2,))
    return {"x": jnp.log(mu) + scale * u, "low": u[0] < 0.5}


def run(path=None, fn=draw, mu=(-1.0, 1.0, 2.0), seed=0, replicates=21, **options):
    key = jax.random.key(seed)
    return jb.sweep(fn, {"mu": mu}, key=key, replicates=replicates, path=path, **options)


def named_draw(fn):
    fn.__name__ = "draw"
    return fn


def contents(path):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.iterdir()}


def stored_cells(path):
    return sorted(int(cell) for file in path.glob("chunk-*") for cell in np.load(file)["cells"])


def test_a_finished_sweep_is_loaded_and_not_recomputed(tmp_path):
    path = tmp_path / "new" / "[a] folder"
    first = run(str(path))
    assert first["x"].sel(mu=-1).isnull().all() and first["x"].sel(mu=[1, 2]).notnull().all()
    before = contents(path)
    with mock.patch("jaxbound.sweeps.chunks._compile", side_effect=AssertionError):
        for again in (run(path), run(path, mu=np.array([-1.0, 1, 2])), jb.load_sweep(path)):
            xr.testing.assert_identical(again, first)
    assert contents(path) == before
    xr.testing.assert_identical(run(), first)


def flip_a_stored_bit(content):
    at = content.index(b"\n", content.index(b"output_0.npy") + 40) + 5
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda c: c[: len(c) // 2], lambda c: c[:-1], lambda c: b"", flip_a_stored_bit]
)
def test_a_damaged_chunk_is_recomputed(damage, tmp_path):
    expected = run(tmp_path)
    victim = sorted(tmp_path.glob("chunk-*"))[4]
    victim.write_bytes(damage(victim.read_bytes()))
    with pytest.raises(ValueError, match="8 of the 63 cells"):
        jb.load_sweep(tmp_path)
    assert victim.exists()
    xr.testing.assert_identical(run(tmp_path), expected)
    assert stored_cells(tmp_path) == list(range(63))


def test_a_pickle_is_never_loaded(tmp_path):
    expected = run(tmp_path)
    victim = next(tmp_path.glob("chunk-*"))
    np.savez(victim, **dict(np.load(victim)) | {"output_0": np.array([{}], object)})
    with mock.patch("pickle.load") as load:
        xr.testing.assert_identical(run(tmp_path), expected)
    load.assert_not_called()


def test_ctrl_c_keeps_every_finished_cell_and_another_chunk_size_resumes(tmp_path):
    fill = Results.fill

    def interrupted(results, *batch):
        if results.done.sum() == 5:
            raise KeyboardInterrupt
        return fill(results, *batch)

    with mock.patch.object(Results, "fill", interrupted), pytest.raises(KeyboardInterrupt):
        run(tmp_path, memory=1, devices=jax.devices()[:1])
    assert jb.load_sweep(tmp_path, partial=True)["low"].count() == 5
    xr.testing.assert_identical(run(tmp_path), run())
    assert stored_cells(tmp_path) == list(range(63))


def test_a_failed_launch_keeps_the_chunk_before_it(tmp_path):
    def resize(starts, _):  # Each launch calls it once.
        if starts[0] > 0:
            raise RuntimeError("lost")
        return starts

    with (
        mock.patch("numpy.resize", resize),
        pytest.raises(RuntimeError, match="lost"),
    ):
        run(tmp_path, devices=jax.devices()[:1])
    assert stored_cells(tmp_path) == list(range(8))


@pytest.mark.parametrize("files", [0, 1, 4])
def test_a_full_disk_is_named_and_loses_nothing(files, tmp_path):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with (
        mock.patch("os.fsync", side_effect=[None] * files + [full]),
        pytest.raises(OSError, match=r"No space left.*rerun to resume") as caught,
    ):
        run(tmp_path)
    assert caught.value.errno == errno.ENOSPC
    before = contents(tmp_path)
    assert len(before) == files
    xr.testing.assert_identical(run(tmp_path), run())
    assert before.items() <= contents(tmp_path).items()
    assert stored_cells(tmp_path) == list(range(63))


def test_a_file_system_without_hard_links_works(tmp_path):
    with mock.patch("os.link", side_effect=OSError(errno.EPERM, "no links")):
        first = run(tmp_path)
    xr.testing.assert_identical(jb.load_sweep(tmp_path), first)


def race(*calls):
    """Runs the calls so that all of them find the folder empty before any claims it."""
    barrier, link = threading.Barrier(len(calls)), os.link

    def link_together(*paths):
        barrier.wait(timeout=300)
        link(*paths)

    with mock.patch("os.link", link_together), concurrent.futures.ThreadPoolExecutor() as pool:
        return list(concurrent.futures.wait([pool.submit(call) for call in calls]).done)


def test_two_runs_of_one_sweep_both_finish(tmp_path):
    for future in race(lambda: run(tmp_path), lambda: run(tmp_path, memory=1)):
        xr.testing.assert_identical(future.result(), run())
    xr.testing.assert_identical(jb.load_sweep(tmp_path), run())


def test_of_two_different_sweeps_one_wins(tmp_path):
    futures = race(lambda: run(tmp_path), lambda: run(tmp_path, seed=1))
    winner, loser = sorted(futures, key=lambda future: future.exception() is not None)
    assert "another key" in str(loser.exception())
    xr.testing.assert_identical(jb.load_sweep(tmp_path), winner.result())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "key"),
        ({"mu": [-1.0, 1.0, 2.0 + 1e-12]}, "grid"),
        ({"mu": [2.0, 1.0, -1.0]}, "grid"),
        ({"replicates": 22}, "number of replicates"),
        ({"fn": lambda key, mu: draw(key, mu)}, "function name"),
        ({"fn": functools.partial(draw, scale=2)}, "function name"),
        ({"fn": named_draw(lambda key, mu: draw(key, mu) | {"x": mu})}, "output structure"),
        ({"fn": named_draw(lambda key, mu: draw(key, mu) | {"low": 1})}, "output structure"),
    ],
)
def test_a_different_sweep_is_refused_and_left_untouched(change, cause, tmp_path):
    run(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"different sweep, with another {cause}"):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


def test_an_edited_function_is_noticed(tmp_path):
    run(tmp_path)
    with pytest.warns(UserWarning, match="has changed") as caught:
        run(tmp_path, fn=named_draw(lambda key, mu: draw(key, mu, scale=2)))
    assert caught[0].filename == __file__


def test_another_sweeps_chunks_are_not_used(tmp_path):
    expected = run(tmp_path / "mine")
    run(tmp_path / "other", seed=1)
    for file in (tmp_path / "other").glob("chunk-*"):
        shutil.copy(file, tmp_path / "mine")
    xr.testing.assert_identical(run(tmp_path / "mine"), expected)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "mine", "not a sweep"),
        ("sweep.json", '{"format": "jaxb', "damaged"),
        ("sweep.json", "[]", "damaged"),
        ("sweep.json", '{"format": "jaxbound-sweep", "version": 2}', "Upgrade jaxbound"),
    ],
)
def test_other_contents_are_refused_and_left_untouched(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        run(tmp_path / name)
    with pytest.raises((ValueError, FileNotFoundError)):
        jb.load_sweep(tmp_path)
    assert contents(tmp_path) == before


def test_a_version_1_store_opens_whole():
    assert json.loads((VERSION_1 / "sweep.json").read_text())["version"] == 1
    stored = jb.load_sweep(VERSION_1)
    assert stored.attrs == {"function": "version_1"}
    assert stored["words"].dims == (*VERSION_1_GRID, "replicate", "words_dim_0")
    for name, values in VERSION_1_GRID.items():
        assert stored[name].values.tolist() == list(values)
    y = np.repeat(np.float32([0.1, 0.2, np.inf, np.inf]), 4)
    np.testing.assert_array_equal(stored["y"].values.ravel(), y, strict=True)
    plain = np.tile([True, True, False, False], 4)
    np.testing.assert_array_equal(stored["plain"].values.ravel(), plain, strict=True)


@pytest.mark.filterwarnings("ignore:The code of fn")
def test_a_version_1_store_resumes_with_the_same_keys(tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "copy")
    min(path.glob("chunk-*")).unlink()
    resumed = jb.sweep(version_1, VERSION_1_GRID, key=jax.random.key(7), replicates=2, path=path)
    xr.testing.assert_identical(resumed, jb.load_sweep(VERSION_1))
