#!/usr/bin/env bash
# Fails unless the committed stubs are what the .proto files generate.
set -euo pipefail
cd "$(dirname "$0")"
fresh=$(mktemp -d)
trap 'rm -r "$fresh"' EXIT
./generate.sh "$fresh"
diff -r -x '*.proto' -x __init__.py -x __pycache__ -x py.typed -x transport.py \
  slotstream_protos "$fresh/slotstream_protos" ||
  { echo "The stubs are out of date: run 'make protos'." >&2; exit 1; }
