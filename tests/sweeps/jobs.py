"""Sweeps that the tests run in other processes, as `python jobs.py JOB ARGS...`."""

import errno
import functools
import os
import re
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxbound as jb
from jaxbound.sweeps.store import Store

GRID = {"n": [6], "mu": np.linspace(0.1, 3, 7), "k": range(1, 4)}  # 105 cells: an odd number.


def awkward(key, n, mu, k, placed=(1.0,) * 4, loose=(1.0,) * 4):
    """Uses each operation that is known to upset sharding."""
    x = mu + jax.random.normal(key, (n,))
    return {
        "pick": jnp.sort(x)[k],
        "count": jax.random.poisson(key, mu * k),
        "steps": jax.lax.while_loop(lambda i: i < 5 * mu, lambda i: i + 1, 0),
        "branch": jax.lax.cond(x[0] > mu, jnp.sum, jax.jit(jnp.max), x),
        "data": jnp.asarray(placed)[k] + jax.jit(lambda: jnp.asarray(loose)[k])(),
        "above": x > mu,
    }


def run(seed=0, **options):
    """On the CPU, like the other processes, since a GPU rounds differently."""
    options.setdefault("devices", jax.devices("cpu"))
    placed = jax.device_put(np.arange(400.0), jax.local_devices()[-1])
    fn = functools.partial(awkward, placed=placed, loose=jnp.arange(400.0))
    return jb.sweep(fn, GRID, key=jax.random.key(seed), replicates=5, **options)


def keep(dataset, file):
    np.savez(file, **{name: values.values for name, values in dataset.items()})


def four_devices(out):
    jax.config.update("jax_num_cpu_devices", 4)
    with mock.patch("jax.shard_map", wraps=jax.shard_map) as spy:
        keep(run(), out)
    assert spy.call_args.kwargs["mesh"].size == 4
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))), jax.disable_jit():
        one_cell = jb.sweep(lambda key: {"x": 1}, {}, key=jax.random.key(0))
    assert one_cell["x"].values.tolist() == [1]


def stall(path):
    """Saves three chunks, then waits to be killed halfway through writing the fourth."""
    save = np.savez

    def slow(file, **arrays):
        if len(list(Path(path).glob("chunk-*"))) == 3:
            file.write(b"PK half a chunk")
            file.flush()
            print("stalled", flush=True)
            time.sleep(600)
        save(file, **arrays)

    with mock.patch("numpy.savez", slow):
        run(path=path)


def host(port, rank, folder):
    from jaxlib import _jax

    # Gloo would otherwise listen on whatever address the machine's name has.
    loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = loopback
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert jax.device_count() == 4
    path = Path(folder) / f"store{rank}"  # The hosts share no file system.
    keep(run(), f"{folder}/plain{rank}.npz")

    def report(**options):
        try:
            run(**options)
        except (OSError, ValueError, RuntimeError) as error:
            print(error, flush=True)

    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch("os.fsync", side_effect=[None, None, full]):
        report(path=path)
    with mock.patch.object(Store, "add", autospec=True, side_effect=Store.add) as spy:
        keep(run(path=path), f"{folder}/resumed{rank}.npz")
    assert spy.call_count == (1 if rank == "0" else 0)
    report(path=path, seed=1)
    report(seed=int(rank))


def peaks():
    """Prints the peak MiB beyond the results, after 100,000 cells and after a million."""

    def mean(key, mu):
        return {"mean": mu + jax.random.uniform(key, (100,)).mean()}

    for replicates in (1_000, 10_000):
        dataset = jb.sweep(mean, {"mu": range(100)}, key=jax.random.key(0), replicates=replicates)
        # Unlike getrusage's figure, this one does not start from the parent's peak.
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        print((peak - dataset.nbytes) / 2**20)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
