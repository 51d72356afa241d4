"""The sidecar: owns a worker's KV pool, and moves byte ranges between pools."""
