"""Internal: places, starts and supervises the services."""
