"""What the ctx and gen processes share: start-up, the routers' streams, and the link to the sidecar."""
