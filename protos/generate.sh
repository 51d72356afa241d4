#!/bin/sh
# Writes the Python stubs and type stubs of every proto under the folder given (default: libs).
set -eu
cd "$(dirname "$0")/.."
out=${1:-libs}
python -m grpc_tools.protoc -I protos \
    --python_out="$out" --grpc_python_out="$out" --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out" \
    protos/kvbaton/v1/*.proto
# Protos that hold no service still get gRPC files, with nothing in them.
for proto in $(grep -L '^service ' protos/kvbaton/v1/*.proto); do
    rm "$out/kvbaton/v1/$(basename "$proto" .proto)"_pb2_grpc.py*
done
