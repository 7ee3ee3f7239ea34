"""The kernels of each kind of processor. `backends.py` has their table."""
