"""Internal: the way of a caption request, from its options and its upload to its events."""

from slotstream.gateway.vision.options import Options, read_options
from slotstream.gateway.vision.pipeline import caption

__all__ = ["Options", "caption", "read_options"]
