"""HTTP and gRPC servers and channels, and who may call them."""
