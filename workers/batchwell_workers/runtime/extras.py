"""Importing the optional libraries that only some sources need."""

import importlib
from typing import Any

from batchwell.errors import ConfigError


def need(module: str, extra: str, what: str) -> Any:
    """Import `module`, or raise a ConfigError that says which package extra to install for `what`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{what} needs {module}, which cannot be imported ({error}). Install the extra batchwell[{extra}]: "
            f'pip install ".[{extra}]" in a clone, or pip install {module}'
        ) from None
