"""The two APIs in front of the pipeline: OpenAI's HTTP API and the public gRPC service."""
