"""The two skins on the pipeline: OpenAI's HTTP API and the public gRPC service."""
