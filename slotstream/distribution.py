"""Internal: whether this is the whole product, or `slotstream-client`, a subset of its files."""

from importlib.util import find_spec

HAS_SERVER = find_spec("slotstream.gateway") is not None
DISTRIBUTION = "slotstream" if HAS_SERVER else "slotstream-client"
CLIENT_ONLY = "slotstream-client only calls a server; to run models, install the package slotstream"
