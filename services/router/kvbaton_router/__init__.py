"""The router: the OpenAI and gRPC gateway, and the choice of workers."""
