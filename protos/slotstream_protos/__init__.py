"""The gRPC interfaces: `v1` is public, `internal` is not."""
