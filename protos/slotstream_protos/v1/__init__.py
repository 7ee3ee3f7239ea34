"""Package `slotstream.v1`: the public interface."""
