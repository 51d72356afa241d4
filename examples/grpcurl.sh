#!/bin/sh
# Calls the gRPC service by reflection, with no proto files. Usage: grpcurl.sh [ADDRESS]
set -eu
address=${1:-127.0.0.1:50051}

grpcurl -plaintext "$address" describe kvbaton.v1.InferenceService
grpcurl -plaintext -d '{
  "messages": [{"role": "user", "content": "What is the capital of France?"}],
  "temperature": 0,
  "max_tokens": 16
}' "$address" kvbaton.v1.InferenceService/Generate
