"""A progress bar that a compiled loop can move."""

from collections.abc import Callable
from typing import Any

import jax
from tqdm import tqdm

from jaxbound.core.staging import largest

_UPDATES = 20  # In each run.
_open: list[Any] = []


def watcher(run: Any, runs: int, steps: int) -> Callable[[jax.Array, jax.Array], None]:
    """The `watch` of `descend` for one of several runs. Under `vmap` it shows the largest loss."""

    def watch(step: jax.Array, loss: jax.Array) -> None:
        def report() -> None:
            shown = largest(jax.lax.stop_gradient(loss) + 0.0)
            jax.debug.callback(_show, run * steps + step, runs * steps, shown)

        due = (step % max(steps // _UPDATES, 1) == 0) | (step == steps)
        jax.lax.cond(due, report, lambda: None)

    return watch


def _show(done: Any, total: Any, loss: Any) -> None:
    if done == 0 or not _open:
        _open[:] = [tqdm(total=int(total), desc="Training", unit="step")]
    bar = _open[0]
    bar.set_postfix(loss=float(loss), refresh=False)
    bar.update(int(done) - bar.n)
    if done == total:
        _open.pop().close()
