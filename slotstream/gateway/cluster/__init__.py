"""Internal: how gateways find replicas and each other."""
