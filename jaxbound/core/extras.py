"""Packages that only some features need."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module` on first use, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This feature needs {module}, from jaxbound's {extra!r} extra. "
            f'In a checkout of jaxbound, run: pip install ".[{extra}]"'
        ) from error
