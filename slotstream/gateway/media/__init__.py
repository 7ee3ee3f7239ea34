"""Internal: turns uploads into samples and pixels. All of it blocks, so run it in a thread."""
