"""The router: it serves the HTTP and gRPC APIs, and chooses the workers for each request."""
