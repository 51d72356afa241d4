"""A module for each family of models. The registry finds them by their `FAMILY`."""
