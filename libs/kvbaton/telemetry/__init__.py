"""Metrics and traces, as every service has them. docs/observability.md lists what they hold."""
