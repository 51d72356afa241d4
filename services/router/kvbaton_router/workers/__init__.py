"""The workers that a router knows, and the choice between them."""
