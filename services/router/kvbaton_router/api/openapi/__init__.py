"""The description of the HTTP routes that /openapi.json serves."""
