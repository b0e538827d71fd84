"""The public calls: run a sweep, and open a stored one."""

import contextlib
import importlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxbound.core import import_extra, whole_number
from jaxbound.core.checks import read_key
from jaxbound.sweeps.axes import read_grid
from jaxbound.sweeps.chunks import Runner
from jaxbound.sweeps.hosts import Hosts
from jaxbound.sweeps.programs import fingerprint, trace_grid
from jaxbound.sweeps.results import Definition, Results, common_outputs, function_name
from jaxbound.sweeps.store import Store, read_results

if TYPE_CHECKING:
    import xarray


def sweep(
    fn: Callable[..., Mapping[str, Any]],
    grid: Mapping[str, Any],
    *,
    key: jax.Array,
    replicates: int = 1,
    path: str | os.PathLike[str] | None = None,
    static: Collection[str] = (),
    memory: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
) -> "xarray.Dataset":
    """Runs `fn` on every combination of the grid's values, vectorised and on every device.

    A cell is one replicate of one combination. Its key depends only on `key`, the axes' names, the
    cell's own values and its replicate number. So its draws are the same whatever the chunk size,
    the devices, the interruptions, or the other values in the grid.

    An axis of numbers is traced, and costs one compilation in all. An axis is static, with one
    compilation for each value, if it holds anything else or if `fn` needs its plain value, as for
    a shape or an `if`. The sweep finds out which by tracing `fn`.

    Args:
        fn: `fn(key, **one_value_per_axis)` returns a dict of arrays. It must work under `jax.jit`
            and `jax.vmap`. Nested dicts and results such as an `Estimate` get dotted names.
        grid: Each axis's name and its distinct values: a list, range, array or pandas column, or
            a dict from labels to values of any kind.
        key: The seed of the whole sweep.
        replicates: How many times to run each combination, with independent keys.
        path: A folder in which to save cells as they finish. The same call resumes from it. A
            folder that holds another sweep is refused.
        static: Axes to pass as plain values even though `fn` can be traced without them.
        memory: The working memory for one chunk on one device, in bytes: by default 32 MiB on a
            CPU and 2 GiB on an accelerator. A chunk holds at least one cell.
        devices: The devices to use. By default all, on every host of a `jax.distributed` job.
        progress: Whether to show a progress bar once the sweep has run for a second.

    Returns:
        A Dataset with a variable for each output. Its dimensions are the grid's axes, then
        `"replicate"`, then the output's own, `"<name>_dim_0"` and so on. An output whose length
        changes along a static axis is padded with NaN.

    Raises:
        ValueError: If an argument is invalid, names collide, or `path` holds something else.
        OSError: If a chunk cannot be saved. Those already saved are kept.

    Example:
        >>> def error(key, n, sd):
        ...     return {"error": abs(sd * jax.random.normal(key, (n,)).mean())}
        >>> grid = {"n": [10, 100], "sd": [0.5, 1.0, 2.0]}
        >>> sweep(error, grid, key=jax.random.key(0), replicates=500)["error"].shape
        (2, 3, 500)
    """
    import_extra("xarray", "sweeps")  # Before the work, and not after it.
    if not callable(fn):
        raise ValueError(f"fn must be a function, but got {fn!r}.")
    key = read_key(key, "run a sweep")
    replicates = whole_number("replicates", replicates)
    memory = None if memory is None else whole_number("memory", memory)
    folder = None if path is None else _folder(path)
    hosts = Hosts(devices)
    axes = read_grid(grid, replicates)

    with _no_ambient_mesh():
        seed = np.asarray(jax.random.key_data(key)).tolist()
        programs = trace_grid(fn, axes, [static] if isinstance(static, str) else static)
    labels, outputs = {axis.name: axis.labels for axis in axes}, common_outputs(axes, programs)
    x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    results = Results(Definition(function_name(fn), seed, x64, labels, replicates, outputs))
    hosts.agree(results, folder is None, memory, len(programs))

    runner = Runner(axes, replicates, seed, hosts.mesh, memory)
    with _no_ambient_mesh(), jax.disable_jit(False), contextlib.ExitStack() as stack:
        store = None if folder is None else Store(folder, results)
        if store:
            hosts.on_first(store.resume, fingerprint(programs.values()))
            hosts.share(results)
            stack.callback(store.save)  # Keeps the last cells after Ctrl-C or an error too.
        bar = stack.enter_context(_progress_bar(results, progress and hosts.is_first))
        for place, program in programs.items():
            for batch in runner.run(program, place, results.done):
                cells = results.fill(*batch)
                if store:
                    hosts.on_first(store.add, cells)
                bar.update(len(cells))
        if store:
            hosts.on_first(store.finish)
    return results.dataset()


def load_sweep(path: str | os.PathLike[str], *, partial: bool = False) -> "xarray.Dataset":
    """Opens a sweep that `sweep` stored, without its function. Changes nothing on disk.

    Args:
        path: The sweep's folder, written by this release or any earlier one.
        partial: Whether to accept a sweep that is unfinished, or still running. Its missing cells
            are then NaN, which turns integer and boolean outputs into floats.

    Returns:
        The Dataset that `sweep` returned.

    Raises:
        FileNotFoundError: If `path` holds no sweep.
        ValueError: If cells are missing and `partial` is false, or the format is a later one.
    """
    results = read_results(_folder(path))
    missing = results.done.size - np.count_nonzero(results.done)
    if missing and not partial:
        raise ValueError(
            f"{missing:,} of the {results.done.size:,} cells in {path} are missing or damaged. "
            "Rerun the sweep to compute them, or pass partial=True to get NaN in their place."
        )
    return results.dataset()


def _no_ambient_mesh() -> Any:
    try:
        return jax.set_mesh(None)
    except ValueError as error:  # Its one objection is to being traced.
        message = "jb.sweep cannot run inside jit, vmap or grad. Put them inside fn."
        raise ValueError(message) from error


def _folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "" or "://" in str(path):
        raise ValueError(f"path must name a folder on a mounted file system, but got {path!r}.")
    return Path(path).expanduser().absolute()


def _progress_bar(results: Results, show: bool) -> Any:
    tqdm = importlib.import_module("tqdm.auto").tqdm  # Late, as it looks for a notebook on import.
    return tqdm(
        desc=results.definition.function,
        total=results.done.size,
        initial=np.count_nonzero(results.done),
        unit=" cells",
        unit_scale=True,
        delay=1,
        disable=not show,
    )
