"""Internal: the Python clients. Their public names are exported by `slotstream`."""
