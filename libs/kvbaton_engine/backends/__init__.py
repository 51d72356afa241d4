"""Where a model's arithmetic runs."""
