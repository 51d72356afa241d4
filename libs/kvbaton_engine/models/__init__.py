"""Models, each written once against the ops that every backend has."""
