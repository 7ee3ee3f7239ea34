"""Package `slotstream.internal`: how the services of one release talk to each other."""
