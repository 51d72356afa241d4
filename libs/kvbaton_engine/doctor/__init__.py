"""The checks of `kvbaton doctor`, which need the engine."""
