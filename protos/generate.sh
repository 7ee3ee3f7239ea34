#!/usr/bin/env bash
# Writes the Python stubs of every .proto file under the given folder (default: beside the files).
# Stubs demand at least the versions that made them, so the tools are the oldest that we support,
# in an environment of their own.
set -euo pipefail
cd "$(dirname "$0")"
out=${1:-.}
tools=$PWD/../.venv-protoc
if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
  "${PYTHON:-python3}" -m venv "$tools"
  "$tools/bin/pip" install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
fi
PATH=$tools/bin:$PATH python -m grpc_tools.protoc -I. \
  --python_out="$out" --grpc_python_out="$out" --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" \
  slotstream_protos/*/*.proto
