"""Internal: what an operator sees and does: listings, evictions and metrics."""
