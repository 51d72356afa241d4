"""Running many prompts without a server of one's own: `kvbaton.LLM` and `kvbaton run-batch`."""
