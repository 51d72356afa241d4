"""What routers, workers and sidecars must agree on about KV: block hashes, shared memory and leases."""
