"""Internal: starts, places and supervises the services with Ray."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slotstream.launcher.foreground import local_service
    from slotstream.launcher.preflight import default_model

__all__ = ["default_model", "local_service"]

_MODULES = {"default_model": "preflight", "local_service": "foreground"}


def __getattr__(name: str) -> object:
    """Every actor imports this package, and none should load the gateway with it."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
