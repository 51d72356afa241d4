"""Brings a prefix that was computed elsewhere into this worker's prefix cache, before its prompt is queued."""
