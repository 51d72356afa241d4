"""From a step's logits to each answer's committed tokens."""
