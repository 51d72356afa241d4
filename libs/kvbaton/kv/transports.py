"""The names that users see for the ways in which KV moves between pools."""

from kvbaton.v1 import transfer_pb2 as pb

TRANSPORT_NAMES = {
    pb.TRANSPORT_NIXL: "NIXL",
    pb.TRANSPORT_GRPC: "gRPC",
    pb.TRANSPORT_NIXL_STAGED: "NIXL, staged through host memory",
    pb.TRANSPORT_GRPC_STAGED: "gRPC, staged through host memory",
}

# A sidecar puts this in the trailing metadata of its own errors, so that callers can tell them from a broken
# connection.
ANSWERED = ("kvbaton-answered", "1")
