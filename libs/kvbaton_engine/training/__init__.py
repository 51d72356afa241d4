"""`kvbaton train-draft`: the engine answers prompts, and a draft head learns from its hidden states."""
