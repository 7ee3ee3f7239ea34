"""Internal: starts, places and supervises the services with Ray."""
