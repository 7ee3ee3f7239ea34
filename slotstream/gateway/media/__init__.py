"""Internal: turns uploads into samples and pixels. Everything here blocks, so run it in a thread."""
