"""Internal: admits requests, reads their media, and turns tokens into text."""
