"""Internal: text to tokens and back."""
