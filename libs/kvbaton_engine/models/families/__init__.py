"""A module for each family of models. The registry finds each `Family` in them."""
