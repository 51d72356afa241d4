"""The heads that can be trained, in torch."""
