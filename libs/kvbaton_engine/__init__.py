"""What ctx and gen workers are made of: scheduler, KV cache, models, sampling, grammars and drafters."""
