"""Internal: what the encoder and the decoder both need."""
