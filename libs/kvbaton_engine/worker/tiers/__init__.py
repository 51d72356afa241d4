"""A worker's side of its host and disk tiers. It decides what is stored and loaded, and its sidecars move the bytes."""
