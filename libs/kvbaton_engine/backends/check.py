"""The result of a check that a host makes of itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str = ""
    required: bool = True  # False for an optional kernel: if it fails, another takes its place
