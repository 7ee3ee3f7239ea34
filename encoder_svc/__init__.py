"""Internal: the service that turns windows into cross-attention keys and values."""
