"""The ways in which KV moves between pools, as people read them."""

from kvbaton.v1 import transfer_pb2 as pb

TRANSPORT_NAMES = {
    pb.TRANSPORT_NIXL: "NIXL",
    pb.TRANSPORT_GRPC: "gRPC",
    pb.TRANSPORT_NIXL_STAGED: "NIXL, staged through host memory",
    pb.TRANSPORT_GRPC_STAGED: "gRPC, staged through host memory",
}

# In the trailing metadata of a sidecar's own errors, which tells them from those of a broken connection.
ANSWERED = ("kvbaton-answered", "1")
