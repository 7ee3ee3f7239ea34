"""The library: the clients' calls on an engine that runs inside the calling process."""
