"""The sections of the benchmark. Each module has a `measure` that gives its findings."""
