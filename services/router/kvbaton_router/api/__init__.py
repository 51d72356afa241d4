"""The APIs in front of the pipeline: OpenAI's and Anthropic's over HTTP, and the public gRPC service."""
