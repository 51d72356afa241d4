"""Admits requests, and sees their jobs through the workers, whatever fails on the way."""
