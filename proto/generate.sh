#!/bin/sh
# Writes the Python stubs of the .proto files into proto/, or into the folder given.
set -eu
here=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
"${PYTHON:-python}" -m grpc_tools.protoc "-Islotrain/proto=$here" \
    --python_out="$scratch" --pyi_out="$scratch" slotrain/proto/pserver.proto
cp "$scratch"/slotrain/proto/* "${1:-$here}"
