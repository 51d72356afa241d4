"""`kvbaton train-draft`: the engine answers prompts, and an EAGLE-3 head learns from its hidden states."""
