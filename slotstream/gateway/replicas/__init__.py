"""Internal: the gateway's side of a replica: connections, leases and routing."""
