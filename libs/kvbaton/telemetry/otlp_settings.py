"""The environment variables that configure an OTLP exporter."""

import os


def otlp_setting(name: str) -> str:
    """The variable for traces, or else the general one. Empty if neither is set."""
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
