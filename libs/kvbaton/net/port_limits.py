"""What any port allows a caller, over HTTP and gRPC alike. docs/security.md lists these."""

import resource

HEADER_BYTES = 32 << 10  # an HTTP request's URL and headers together
METADATA_BYTES = 8 << 10  # a gRPC call's
HEADERS = 100
HANDSHAKE_S = 10.0  # for TLS, and again for a request's headers
BODY_S = 30.0
CONNECTIONS = 4096


def affordable(connections: int) -> int:
    """Caps a port's connections, so that a process whose four ports are all full still has file descriptors left."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(connections, descriptors // 5)
