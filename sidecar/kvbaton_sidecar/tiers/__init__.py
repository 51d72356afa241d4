"""Keeps copies of a pool's blocks in host memory and on a disk, under keys that the worker chooses."""
