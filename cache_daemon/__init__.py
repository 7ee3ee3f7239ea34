"""Internal: the daemon that owns the pool and leases its slots."""
