"""Compares and names fingerprints. A fingerprint holds everything about a worker that can change an answer."""

import hashlib

from kvbaton.v1.worker_pb2 import Fingerprint

# Increase this when a change to the protos or the KV layout keeps old and new workers from sharing a request.
PROTOCOL = 4


def differences(ours: Fingerprint, theirs: Fingerprint) -> str:
    """Names each field that differs, with both values. Empty if the two may share a request."""
    pairs = ((field, getattr(ours, field), getattr(theirs, field)) for field in Fingerprint.DESCRIPTOR.fields_by_name)
    return "; ".join(f"{field} differs ({a or 'none'} and {b or 'none'})" for field, a, b in pairs if a != b)


def short_name(fingerprint: Fingerprint, settings: bytes = b"") -> str:
    """A short hash of the fingerprint. With a router's own `settings`, this is OpenAI's `system_fingerprint`."""
    return "fp_" + hashlib.sha256(fingerprint.SerializeToString(deterministic=True) + settings).hexdigest()[:12]
