"""Libraries that only some users need."""

import importlib
from typing import Any

from fedmq.shared.errors import ConfigError


def require_extra(module: str, extra: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ConfigError(f"{what} needs {module}. Install it, or install fedmq with its `{extra}` extra.") from None
