"""Internal: starts, places and supervises the services with Ray."""

from slotstream.launcher.foreground import local_service
from slotstream.launcher.preflight import default_model

__all__ = ["default_model", "local_service"]
