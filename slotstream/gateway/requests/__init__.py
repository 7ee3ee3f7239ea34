"""Internal: a request's life: admission, upload, leases, and its one end."""
