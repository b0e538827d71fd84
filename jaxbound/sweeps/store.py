"""A folder that holds a sweep's definition and its finished cells.

There is no lock to go stale. A file appears under its name only when it is whole, the definition
is never replaced, and any two runs that share it compute the same cells.
"""

import contextlib
import hashlib
import io
import json
import os
import time
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxbound.sweeps import manifest
from jaxbound.sweeps.results import Definition, Results

MANIFEST = "sweep.json"
CHUNKS = "chunk-*.npz"
UNFINISHED = ".writing-*"


def read_results(path: Path) -> Results:
    """Whatever the store at `path` holds. Changes nothing there."""
    if not (path / MANIFEST).is_file():
        raise FileNotFoundError(f"{path} holds no sweep: it has no {MANIFEST}.")
    header, definition = _read_manifest(path)
    results = Results(definition)
    _read_chunks(path, header["id"], results)
    return results


class Store:
    """Saves the cells of `results` as they finish."""

    def __init__(self, path: Path, results: Results) -> None:
        self.path, self.results = path, results
        self.id = ""
        self.unsaved: list[np.ndarray] = []
        self.unsaved_cells = 0
        self.began = self.last_saved = time.monotonic()

    def resume(self, fingerprint: str) -> None:
        """Creates the store, or checks that it holds this sweep and loads its finished cells."""
        code = {"jax": jax.__version__, "fingerprint": fingerprint}
        if not (self.path / MANIFEST).exists():
            self._create(code)
        header, stored = _read_manifest(self.path)
        if difference := manifest.difference(stored, self.results.definition):
            raise ValueError(
                f"{self.path} holds a different sweep, with {difference}. It was left untouched. "
                "Choose another path, or open that sweep with jb.load_sweep."
            )
        if header["code"]["jax"] == code["jax"] and header["code"] != code:
            warnings.warn(
                f"The code of fn, or data that it uses, has changed since {self.path} was begun. "
                "The cells stored there are kept. If their values would differ, use a new path.",
                stacklevel=4,
            )
        self.id = header["id"]
        for damaged in _read_chunks(self.path, self.id, self.results):
            damaged.unlink(missing_ok=True)

    def add(self, cells: np.ndarray) -> None:
        """Notes finished cells. Quick chunks share a file, so that files stay few and cheap."""
        self.unsaved.append(cells)
        self.unsaved_cells += len(cells)
        now, definition = time.monotonic(), self.results.definition
        if (
            now - self.last_saved >= np.clip((now - self.began) / 50, 0.25, 30)
            or self.unsaved_cells >= definition.cells / 16
            or self.unsaved_cells * definition.cell_bytes >= 2**24
        ):
            self.save()

    def save(self) -> None:
        """Writes the cells that are not yet on disk."""
        unsaved, self.unsaved, self.unsaved_cells = self.unsaved, [], 0
        if not any(map(len, unsaved)):
            return
        cells = np.concatenate(unsaved).astype("<u4")
        rows: dict[str, Any] = {
            f"output_{i}": values[cells] for i, values in enumerate(self.results.values.values())
        }
        name = f"chunk-{cells[0]:010d}-{hashlib.sha256(cells.tobytes()).hexdigest()[:16]}.npz"
        self._publish(name, lambda f: np.savez(f, id=self.id, cells=cells, **rows), os.replace)
        self.last_saved = time.monotonic()

    def finish(self) -> None:
        """Saves the rest, and removes what was left half written too long ago to be in use."""
        self.save()
        for file in self.path.glob(UNFINISHED):
            with contextlib.suppress(OSError):
                if time.time() - file.stat().st_mtime > 3600:
                    file.unlink()

    def _create(self, code: dict[str, str]) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"path must be a folder, but {self.path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        others = sorted(f.name for f in self.path.iterdir() if not f.name.startswith("."))
        if others and not (self.path / MANIFEST).exists():
            raise ValueError(
                f"{self.path} holds {others[0]!r} but no {MANIFEST}, so it is not a sweep. It was "
                "left untouched. Choose a new or empty folder."
            )
        header = {
            "format": manifest.FORMAT,
            "version": manifest.VERSION,
            "id": manifest.identity(self.results.definition),
            "code": code,
        }
        text = json.dumps(header | manifest.encode(self.results.definition)) + "\n"
        self._publish(MANIFEST, lambda file: file.write(text.encode()), _link_unless_present)

    def _publish(
        self, name: str, write: Callable[[Any], Any], move: Callable[[Path, Path], None]
    ) -> None:
        """Writes a file under a private name, and gives it its own once it is on disk."""
        private = self.path / UNFINISHED.replace("*", uuid.uuid4().hex)
        try:
            with private.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            move(private, self.path / name)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not save the sweep in {self.path}: {error.strerror or error}. The chunks "
                "already saved are safe. Free some space or fix the cause, then rerun to resume.",
            ) from error
        finally:
            with contextlib.suppress(OSError):
                private.unlink()


def _link_unless_present(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        # Another run came first and its definition stands, or this file system has no links.
        if not target.exists():
            os.replace(source, target)


def _read_manifest(path: Path) -> tuple[dict[str, Any], Definition]:
    try:
        fields = json.loads((path / MANIFEST).read_bytes())
        form, version = fields["format"], fields["version"]
        if (form, version) == (manifest.FORMAT, manifest.VERSION):
            header = {"id": fields["id"], "code": {"jax": None, **fields["code"]}}
            return header, manifest.decode(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path / MANIFEST} is damaged or does not describe a sweep ({error!r}). The folder "
            "was left untouched."
        ) from error
    raise ValueError(
        f"{path} is in format {form!r}, version {version!r}, and this release reads "
        f"{manifest.FORMAT!r} up to version {manifest.VERSION}. Upgrade jaxbound to open it."
    )


def _read_chunks(path: Path, sweep_id: str, results: Results) -> list[Path]:
    """Fills `results` from each sound chunk of this sweep, and returns the damaged files."""
    damaged = []
    for file in sorted(path.glob(CHUNKS)):
        try:
            content = file.read_bytes()
        except FileNotFoundError:  # Another run found it damaged.
            continue
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                if str(arrays["id"]) == sweep_id:
                    results.fill(*_checked(arrays, results.definition))
        except MemoryError:
            raise
        except Exception:  # Broken bytes upset the zip and npy readers in many different ways.
            damaged.append(file)
    return damaged


def _checked(arrays: Any, definition: Definition) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A chunk's cells and outputs. Reading an array verifies its CRC-32."""
    cells, outputs = arrays["cells"], {}
    for i, (name, (shape, dtype)) in enumerate(definition.outputs.items()):
        rows = outputs[name] = arrays[f"output_{i}"]
        if (rows.shape, rows.dtype.name) != ((len(cells), *shape), dtype.name):
            raise ValueError(f"Output {name!r} does not match the sweep's definition.")
    return cells, outputs
