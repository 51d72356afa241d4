"""Speculation: guessing a sequence's next tokens, so that one pass of the target can commit several."""
