"""From logits to tokens: logits processors, the sampler, and beam search."""
